"""The output of `run` without a terminal."""

import json
import subprocess
from pathlib import Path

from agentloop import NodeResult
from tests.cli.model_server import MockReply, build_call_reply
from tests.cli.output import extract_suggested_command
from tests.cli.pseudo_terminal import CLI_COMMAND
from tests.cli.sample_runs import INJECTION_PAYLOAD


def test_pipe_receives_the_final_text_once(cli, model):
    Path("notes.txt").write_text("milk")
    first = MockReply(["Let me look."], [("read_file", {"path": "notes.txt"})])
    model.script = [
        first,
        MockReply(["Half an ans"], disconnect=True),
        MockReply(["Buy ", "milk."]),
    ]
    invocation = cli("run Shop --tools read", *model.flags)
    assert invocation.stdout == "Buy milk.\n"
    assert "✓ read_file path=notes.txt" in invocation.stderr
    assert "discarded (cut)" in invocation.stderr
    assert "tokens: 110\n" in invocation.stderr


def test_json_flag_suppresses_other_output(cli, model):
    model.script = [INJECTION_PAYLOAD]
    invocation = cli("run Hi --json", *model.flags)
    assert NodeResult.from_json(invocation.output).output == INJECTION_PAYLOAD
    assert invocation.output.replace("\n", "").isprintable()


def test_output_is_utf_8_in_any_locale(model, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    model.script = ["Café 日本"]
    output = subprocess.check_output([*CLI_COMMAND, "run", "Hi", "--json", *model.flags])
    assert json.loads(output)["output"] == "Café 日本"


def test_untrusted_text_is_escaped_in_a_log(cli, model):
    calls = [
        ("read_file", {"path": INJECTION_PAYLOAD}),
        (INJECTION_PAYLOAD, {}),
        ("shell", {"command": INJECTION_PAYLOAD}),
    ]
    model.script = [MockReply([INJECTION_PAYLOAD], calls)]
    invocation = cli("run Hi --run-id a --tools read,shell", *model.flags, status=1)
    for text in (invocation.stderr, cli("show a").stdout):
        assert r"[bold red]loud[/] :smile: {{ 7*7 }} \x1b]0;title\x07" in text
        assert text.replace("\n", "").isprintable()


def test_resume_is_suggested_only_for_the_max_repeats_detector(cli, model):
    model.script = lambda body: build_call_reply("list_files")
    stopped = cli("run Hi --tools read --max-repeats 2", *model.flags, status=1)
    cli(extract_suggested_command(stopped, "To continue"), status=1)
    assert len(model.requests) == 4
    stderr = cli("run Hi --run-id cycle --tools read", *model.flags, status=1).stderr
    termination = json.loads(cli("show cycle --json").stdout)["termination"]
    assert termination["detail"]["signal"] == "repeat_cycle"
    assert termination["message"] in stderr
    assert "agentloop resume" not in stderr


def test_truncated_answer_suggests_max_tokens(cli, model):
    model.script = [MockReply(["Half"], finish_reason="length"), "Whole."]
    stopped = cli("run Hi --run-id a --max-tokens 10", *model.flags, status=1)
    assert "raise --max-tokens" in stopped.stderr
    assert extract_suggested_command(stopped, "To continue") == "resume a --max-tokens N"
    assert cli("resume a --max-tokens 50").stdout == "Whole.\n"
