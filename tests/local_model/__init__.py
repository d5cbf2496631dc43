"""A small real model on loopback, for `make run` and the tests: SmolLM2 served by llama.cpp."""

from tests.local_model.install import install_local_model, is_installed
from tests.local_model.server import LocalModel, serve_local_model

__all__ = ["LocalModel", "install_local_model", "is_installed", "serve_local_model"]
