"""Download the server and the model into .cache/, once."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
lazy import rattler
lazy from huggingface_hub import hf_hub_download

lazy from tests.local_model.convert import SOURCE_FILES, convert_to_gguf

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
LLAMA_CPP_VERSION = "9222"

CACHE_DIRECTORY = Path(__file__).parents[2] / ".cache" / "local-model"
CONDA_PREFIX = CACHE_DIRECTORY / f"llama.cpp-{LLAMA_CPP_VERSION}"
SERVER_PATH = CONDA_PREFIX / "bin" / "llama-server"
WEIGHTS_PATH = CACHE_DIRECTORY / f"smollm2-{REVISION[:8]}.gguf"

# A conda prefix cannot be built elsewhere and renamed, so a marker file records completion.
_INSTALL_MARKER = CONDA_PREFIX / ".installed"


def is_installed():
    return _INSTALL_MARKER.exists() and WEIGHTS_PATH.exists()


def install_local_model():
    """Download missing files. Safe to interrupt, and to call from several processes at once."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE_DIRECTORY / "lock"):
        if not _INSTALL_MARKER.exists():
            print(f"Downloading llama.cpp {LLAMA_CPP_VERSION} (about 200 MB)", file=sys.stderr)
            asyncio.run(_install_server())
        if not WEIGHTS_PATH.exists():
            print(f"Downloading {REPOSITORY} (270 MB)", file=sys.stderr)
            _install_weights()


async def _install_server():
    """Install conda-forge's build. rattler does not need conda to be installed."""
    build = "*" if sys.platform == "darwin" else "cpu*"
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as download_directory:
        packages = await rattler.solve(
            ["conda-forge"],
            [f"llama.cpp =={LLAMA_CPP_VERSION} {build}"],
            gateway=rattler.Gateway(Path(download_directory, "index"), show_progress=True),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            packages, CONDA_PREFIX, cache_dir=Path(download_directory, "packages")
        )
    _INSTALL_MARKER.touch()


def _install_weights():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the lazy import is resolved
    if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # epoll overflows above 24 days
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as download_directory:
        for name in SOURCE_FILES:
            hf_hub_download(REPOSITORY, name, revision=REVISION, local_dir=download_directory)
        print("Converting it for llama.cpp", file=sys.stderr)
        converted = Path(download_directory, WEIGHTS_PATH.name)
        convert_to_gguf(Path(download_directory), converted)
        converted.replace(WEIGHTS_PATH)
