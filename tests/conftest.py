"""Fixtures for real services. If one is not installed, its tests are skipped, or fail in CI."""

import os
import sys
from pathlib import Path

import pytest

from tests import services
from tests.local_model import is_installed, serve_local_model

WIRE_DIRECTORY = Path(__file__).parents[2] / "shared" / "wire"


def require_installed(dependency, name, install_hint):
    """Return `dependency` if it is truthy. Otherwise skip the test, or fail it in CI."""
    if dependency:
        return dependency
    fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
    return fail_or_skip(f"{name} is not installed: {install_hint}")


@pytest.fixture(scope="session")
def local_model():
    require_installed(is_installed(), "The local model", "run `make model`")
    with serve_local_model() as model:
        yield model


@pytest.fixture(scope="session")
def postgres():
    bin_directory = require_installed(
        services.find_postgres(), "PostgreSQL", "install the postgresql package"
    )
    with services.serve_postgres(bin_directory) as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    program = require_installed(
        services.find_temporal(), "Temporal", "put its `temporal` command on PATH"
    )
    with services.serve_temporal(program) as server:
        yield server


@pytest.fixture(scope="session")
def mcp_servers():
    """The directory that contains `mcp-server-git` and `mcp-server-time`."""
    bin_directory = Path(sys.executable).parent
    require_installed(
        (bin_directory / "mcp-server-git").exists(), "mcp-server-git", "run `make setup`"
    )
    return bin_directory


@pytest.fixture(scope="session")
def recent_git():
    return require_installed(services.find_recent_git(), "git 2.46 or later", "upgrade git")


@pytest.fixture(scope="session")
def chromium():
    """The browser's path, for Playwright's `executable_path`."""
    return require_installed(
        services.find_program("chromium"), "Chromium", "install the chromium package"
    )


@pytest.fixture(scope="session")
def wire():
    """The directory of recorded provider traffic. It is external data, so even CI may lack it."""
    if not WIRE_DIRECTORY.is_dir():
        pytest.skip(f"No recorded provider traffic in {WIRE_DIRECTORY}")
    return WIRE_DIRECTORY
