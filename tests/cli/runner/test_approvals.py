"""`approve`, `deny`, `--ask` and `--allow`, without a terminal."""

import json
import subprocess
from pathlib import Path

from tests.cli.model_server import MockReply, build_call_reply
from tests.cli.output import extract_suggested_command


def test_run_pauses_for_each_decision_without_a_terminal(cli, model):
    calls = [("shell", {"command": f"echo x >> {name}"}) for name in "ab"]
    model.script = [MockReply(calls=calls), "Done."]
    paused = cli("run Hi --run-id job --tools shell", *model.flags, status=1)
    assert "command: echo x >> a" in paused.stderr
    assert not Path("a").exists()

    still_paused = cli(extract_suggested_command(paused, "To approve"), status=1)
    assert "No call" in cli(extract_suggested_command(paused, "To approve"), status=2).stderr
    assert (
        cli(extract_suggested_command(still_paused, "To deny"), "--reason", "too risky").stdout
        == "Done.\n"
    )
    assert (Path("a").read_text(), Path("b").exists()) == ("x\n", False)
    assert "too risky" in model.last_message
    assert "no pending calls" in cli("approve job", status=2).stderr


def test_remembered_approval_applies_to_identical_calls(cli, model):
    model.script = [*[build_call_reply("shell", command="echo x >> a")] * 2, "Done."]
    cli("run Hi --run-id job --tools shell --expect awaiting_approval", *model.flags)
    cli("approve job --remember")
    assert Path("a").read_text() == "x\nx\n"


def test_ask_takes_precedence_over_allow(cli, model):
    model.script = [
        build_call_reply("shell", command="touch a"),
        build_call_reply("write_file", path="b", content=""),
    ]
    flags = "--tools shell,write --allow '*' --ask 'write_*' --expect awaiting_approval"
    cli(f"run Hi {flags}", *model.flags)
    assert (Path("a").exists(), Path("b").exists()) == (True, False)


def test_only_read_only_mcp_tools_execute_without_approval(cli, model, mcp_servers):
    subprocess.run(["git", "init", "-q"], check=True)
    model.script = [
        build_call_reply("git_status", repo_path="."),
        build_call_reply("git_reset", repo_path="."),
    ]
    invocation = cli("run Hi --json --mcp", mcp_servers / "mcp-server-git", *model.flags, status=1)
    assert [r["status"] for r in json.loads(invocation.stdout)["receipts"]] == ["ok", "pending"]
    assert "no-such-server" in cli("run Hi --mcp no-such-server", *model.flags, status=1).stderr
