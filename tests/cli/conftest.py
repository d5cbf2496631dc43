import shlex

import pytest
from click.testing import CliRunner

from agentloop.cli import main
from tests.cli.model_server import serve_model


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Give each test an empty working directory and its own default store."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_DATA_HOME", "AGENTLOOP_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def model():
    with serve_model() as server:
        yield server


@pytest.fixture
def cli():
    """A function that runs the command in this process, without a TTY, and asserts its status."""

    def invoke_cli(command_line, *extra_arguments, status=0, input=None):
        arguments = [*shlex.split(command_line), *map(str, extra_arguments)]
        invocation = CliRunner().invoke(main, arguments, input=input, catch_exceptions=False)
        assert invocation.exit_code == status, invocation.output
        return invocation

    return invoke_cli
