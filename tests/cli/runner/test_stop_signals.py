"""The first signal lets a running write finish, and the second forces the stop."""

import json
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.cli.model_server import build_call_reply
from tests.cli.pseudo_terminal import TIMEOUT, Terminal
from tests.tools.support import STDIO_SERVER

MCP_COMMAND = shlex.join([*map(str, STDIO_SERVER), "wait_for_file"])
WAIT_MESSAGE = "waiting up to 5 s for wait_for_file to finish; press Ctrl-C again"


def wait_for_file(name):
    deadline = time.monotonic() + TIMEOUT
    while not Path(name).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_statuses(cli):
    return [receipt["status"] for receipt in json.loads(cli("show a --json").stdout)["receipts"]]


@pytest.fixture
def start_run(model):
    return lambda *flags: Terminal(
        "run", "Hi", "--run-id", "a", "--allow", "*", *model.flags, *flags
    )


def test_first_signal_waits_for_the_write_of_a_child(cli, model, start_run):
    Path("job.toml").write_text(
        f'children = ["clerk"]\n[[agents.clerk.mcp]]\nserver = {MCP_COMMAND!r}\n'
    )
    model.script = [
        build_call_reply("clerk", task="Write."),
        build_call_reply("wait_for_file", path="released"),
    ]
    with start_run("-c", "job.toml") as terminal:
        wait_for_file("waiting")
        terminal.process.send_signal(signal.SIGTERM)
        terminal.wait_for_text(WAIT_MESSAGE)
        terminal.process.send_signal(signal.SIGHUP)  # never forces the stop
        Path("released").touch()
        assert terminal.wait_for_exit() == 143
    assert "clerk / ✓ wait_for_file" in cli("show a").stdout
    assert len(model.requests) == 2


def test_second_ctrl_c_interrupts_the_write(cli, model, start_run):
    model.script = [build_call_reply("wait_for_file", path="released")]
    with start_run("--mcp", MCP_COMMAND) as terminal:
        wait_for_file("waiting")
        terminal.send_keys("\x03")
        terminal.wait_for_text(WAIT_MESSAGE)
        terminal.send_keys("\x03")
        terminal.wait_for_text("unfinished")
        assert terminal.wait_for_exit() == 130
        assert terminal.text.endswith("agentloop resume a")
    assert get_statuses(cli) == ["unknown"]


def test_shell_is_interrupted_by_the_first_ctrl_c(cli, model, start_run):
    model.script = [build_call_reply("shell", command="touch waiting; sleep 3; touch finished")]
    with start_run("--tools", "shell") as terminal:
        wait_for_file("waiting")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == 130
        assert "waiting up to" not in terminal.text
    assert get_statuses(cli) == ["unknown"]
    assert not Path("finished").exists()
