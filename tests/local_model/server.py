"""Start and stop llama.cpp's server."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.local_model.install import SERVER_PATH, WEIGHTS_PATH
from tests.services import Daemon, find_free_port

TEMPLATE_PATH = Path(__file__).with_name("tools.jinja")


@dataclass(frozen=True)
class LocalModel:
    """Serves Chat Completions, Responses and Anthropic's Messages, including token counting."""

    base_url: str
    name: str = "smollm2"
    context_window: int = 2048


@contextmanager
def serve_local_model():
    """Serve the installed model, one request at a time, with a default temperature of 0."""
    port = find_free_port()
    model = LocalModel(f"http://127.0.0.1:{port}/v1")
    command = [
        *(
            SERVER_PATH,
            "--model",
            WEIGHTS_PATH,
            "--alias",
            model.name,
            "--chat-template-file",
            TEMPLATE_PATH,
        ),
        *("--host", "127.0.0.1", "--port", port, "--offline", "--no-ui"),
        *("--ctx-size", model.context_window, "--parallel", 1, "--threads", 1, "--temp", 0),
    ]
    with Daemon(command, is_ready=lambda: _is_healthy(model)):
        yield model


def _is_healthy(model):
    try:
        return httpx.get(f"{model.base_url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
