"""`runs`, `show`, `delete`, and the files that `report` and `export` write."""

import json
from pathlib import Path

import anyio
import pytest

from agentloop.cli.storage import SETTINGS_KEY
from agentloop.stores import SqliteStore
from tests.cli.model_server import build_call_reply


@pytest.fixture
def stored_runs(cli, model):
    model.script = [build_call_reply("list_files"), "Nothing here."]
    cli("run Look --run-id first --tools read --price 1,10", *model.flags)
    cli("run Wait --run-id second --tokens 5", *model.flags, status=1)


def test_runs_are_listed_most_recent_first(cli, stored_runs):
    _, second, first = map(str.split, cli("runs").stdout.splitlines())
    assert second[:2] + second[4:] == ["second", "budget_exhausted", "0", "-", "main"]
    assert first[:2] + first[4:] == ["first", "completed", "220", "$0.0004", "main"]
    for flags, expected_id in (("-n 1", "second"), ("--status completed", "first")):
        assert [run["run_id"] for run in json.loads(cli(f"runs --json {flags}").stdout)] == [
            expected_id
        ]


def test_default_store_is_owner_only_and_environment_variable_overrides_it(
    cli, stored_runs, home, monkeypatch
):
    [file] = home.rglob("runs.db")
    assert file.parent.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("AGENTLOOP_STORE", "typo.db")
    assert "no store at typo.db" in cli("runs", status=2).stderr
    assert not Path("typo.db").exists()


def test_show_prints_prompt_calls_answer_and_termination(cli, stored_runs):
    output = cli("show first").stdout
    for expected in ("Look\n", "✓ list_files", "\nNothing here.\n", "✓ completed  tokens: 220"):
        assert expected in output
    assert json.loads(cli("show first --json").stdout)["output"] == "Nothing here."
    assert "agentloop resume second --tokens 10" in cli("show second").stdout


def test_resume_suggestion_for_a_running_run_is_conditional(cli, stored_runs, home):
    async def remove_termination_entry():
        async with SqliteStore(next(home.rglob("runs.db"))) as store:
            entries = await store.load("second")
            await store.delete("second")
            await store.append("second", 0, entries[:-1])
            await store.put_text("second", SETTINGS_KEY, "{}")

    anyio.run(remove_termination_entry)
    assert "If its process crashed  agentloop resume second" in cli("show second").stdout


def test_delete_removes_nothing_if_any_id_is_unknown(cli, stored_runs):
    cli("delete first typo", status=2)
    assert "first" in cli("runs").stdout
    cli("delete first second")
    assert cli("runs").output == "No runs.\n"


@pytest.mark.parametrize("command", ["show", "resume", "deny", "report -o x", "export -o x"])
def test_unknown_run_id_exits_with_2(cli, command):
    assert "no run 'typo'" in cli(f"{command} typo", status=2).stderr
    assert not Path("x").exists()


@pytest.mark.parametrize("command", ["report", "export"])
def test_output_is_written_but_never_overwrites_the_store(cli, stored_runs, home, command):
    [store] = home.rglob("runs.db")
    assert "is the store file" in cli(f"{command} first -o", store, status=2).stderr
    cli(f"{command} first -o new/out")
    assert "Nothing here." in Path("new/out").read_text()


def test_non_store_file_is_rejected_and_unmodified(cli):
    Path("notes.txt").write_text("my notes " * 100)
    assert "not an agentloop store" in cli("runs --store notes.txt", status=1).stderr
    assert Path("notes.txt").read_text() == "my notes " * 100
