"""Resuming a stored run."""

import signal
import subprocess
import threading
import time
from pathlib import Path

import anyio
import pytest

from agentloop import AgentLoop, Budget, NodeInput, NodeSpec
from agentloop.stores import SqliteStore
from agentloop.testing import ScriptedProvider
from tests.cli.model_server import MockReply, build_call_reply
from tests.cli.output import extract_suggested_command
from tests.cli.pseudo_terminal import CLI_COMMAND


def test_resume_uses_the_stored_settings(cli, model, tmp_path, monkeypatch):
    Path("work").mkdir()
    model.script = [*(build_call_reply("write_file", path=n, content="x") for n in "ab"), "Done."]
    flags = "--tools write --root work --model-calls 1 --tokens 90000 --instructions Hurry"
    stopped = cli(
        f"run Write --run-id 'my job' --store {tmp_path}/s.db {flags}", *model.flags, status=1
    )
    assert "tokens: 110/90000" in stopped.stderr

    monkeypatch.chdir("work")
    cli("resume 'my job' --store ../s.db", status=1)
    assert len(model.requests) == 1
    cli(extract_suggested_command(stopped, "To continue"), status=1)
    cli("resume 'my job' --store ../s.db --usd 1", status=2)  # rejected, so it is not stored
    invocation = cli("resume 'my job' --store ../s.db --model-calls none")
    assert (invocation.stdout, sorted(path.name for path in Path().iterdir())) == (
        "Done.\n",
        ["a", "b"],
    )
    assert "tokens: 330/90000" in invocation.stderr
    assert model.requests[-1]["messages"][0]["content"] == "Hurry"
    assert cli("resume 'my job' --store ../s.db").stdout == "Done.\n"
    assert len(model.requests) == 3


def test_existing_run_id_requires_the_same_prompt(cli, model):
    model.script = ["Hello."]
    cli("run Hi --run-id a --tokens 5", *model.flags, status=1)
    assert "use a new --run-id" in cli("run Bye --run-id a --tokens none", status=2).stderr
    cli("run Hi --run-id a", status=1)
    assert cli("resume a --tokens none").stdout == "Hello.\n"


def test_run_started_from_python_can_be_shown_but_not_resumed(cli):
    async def run_from_python():
        async with SqliteStore("s.db") as store:
            node_input = NodeInput(NodeSpec("main"), "Hi", run_id="a", budget=Budget(tokens=1))
            await AgentLoop(ScriptedProvider([]), store=store).run_node(node_input)

    anyio.run(run_from_python)
    assert "started by a program" in cli("resume a --store s.db", status=2).stderr
    output = cli("show a --store s.db").stdout
    assert "budget_exhausted" in output
    assert "agentloop resume" not in output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_run_resumes_after_a_signal(cli, model, signal_number):
    request_received = threading.Event()
    model.script = lambda body: request_received.set() or MockReply(["Par", threading.Event()])
    with subprocess.Popen([*CLI_COMMAND, "run", "Hi", "--run-id", "a", *model.flags]) as process:
        assert request_received.wait(60)
        process.send_signal(signal_number)
    is_graceful = signal_number == signal.SIGTERM
    assert process.returncode == (143 if is_graceful else -9)
    assert ("cancelled" if is_graceful else "running") in cli("runs").stdout
    if not is_graceful:
        assert "! running" in cli("show a").stdout
        assert "--force" in cli("delete a", status=2).stderr
    model.script = ["Whole."]
    assert cli("resume a").stdout == "Whole.\n"


def test_interrupted_write_is_shown_and_not_repeated(cli, model):
    model.script = [build_call_reply("shell", command="echo x >> a; sleep 60"), "Unsure."]
    flags = "--run-id a --tools shell --allow shell"
    with subprocess.Popen([*CLI_COMMAND, "run", "Hi", *flags.split(), *model.flags]) as process:
        while not Path("a").exists() and process.poll() is None:
            time.sleep(0.01)
        assert "sleep 60  unfinished" in cli("show a").stdout
        process.terminate()
    assert "sleep 60  unknown" in cli("resume a").stderr
    assert Path("a").read_text() == "x\n"


def test_postgres_run_resumes_and_store_url_is_not_printed(cli, model, postgres):
    model.script, dsn = ["Hello."], postgres.create_database()
    stopped = cli("run Hi --run-id a --tokens 5 --store", dsn, *model.flags, status=1)
    assert extract_suggested_command(stopped, "To continue") == "resume a --tokens 10 --store URL"
    assert cli("resume a --tokens none --store", dsn).stdout == "Hello.\n"
