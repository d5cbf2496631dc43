"""The flags that configure a job."""

import dataclasses
import json

import anyio
import pytest

from agentloop import Budget
from agentloop.stores import SqliteStore
from tests.cli.model_server import build_call_reply


@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(Budget) if field.init])
def test_each_budget_key_has_a_flag_that_sets_the_limit(cli, model, key):
    model.script = ["Hello."]
    value = "read_*=9000" if key == "calls_per_tool" else "9_000"
    cli(
        f"run Hi --run-id a --store s.db --price 1,2 --{key.replace('_', '-')}", value, *model.flags
    )

    async def load_limits():
        async with SqliteStore("s.db") as store:
            return (await store.load("a"))[1].limits

    assert anyio.run(load_limits) == {"turns": 100, key.replace("_tool", "_tool:read_*"): 9000}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens -5", "budget.tokens must be an integer above 0"),
        ("--tokens 1.5", "budget.tokens must be an integer above 0"),
        ("--usd nan", "budget.usd must be a number above 0"),
        ("--usd 1,5", "'1,5' is not a number"),
        ("--usd 1", "pass --price INPUT,OUTPUT"),
        ("--price 3", "INPUT,OUTPUT"),
        ("--calls-per-tool 3", "GLOB=N"),
        ("--tools raed", "'read', 'write', 'shell' or 'fetch'"),
        ("--tools read --root missing", "missing"),
        ("--tools read --root '~nobody-here/x'", "nobody-here"),
        ("--store :memory:", "requires a file path"),
        ("--tools write --ask writ_file", "no tool matches 'writ_file'"),
        ("--session team", "session needs a limit"),
        ("--session-usd 3", "session.name is missing"),
        ("--max-repeats 1", "max_repeats must be greater than or equal to 2"),
        ("--api-key-env UNSET_KEY", "UNSET_KEY is not set"),
        ("--model gpt-5", "vendor:model"),
        ("--expect done", "budget_exhausted"),
        ("--run-id ''", "printable"),
        ("--store mysql://localhost/x", "postgresql://"),
        ("--mcp 'server \"open'", "quotes"),
    ],
)
def test_invalid_flag_exits_with_2_before_any_request(cli, model, flags, message):
    invocation = cli(f"run Hi {' '.join(model.flags)} {flags}", status=2)
    assert message in invocation.stderr
    assert not (invocation.stdout or model.requests or cli("runs").stdout)


def test_tools_are_disabled_by_default(cli, model):
    model.script = lambda body: "Hello."
    cli("run Hi", *model.flags)
    assert model.tool_names == set()
    cli("run Hi --tools read,fetch", *model.flags)
    assert model.tool_names == {"read_file", "list_files", "search_files", "fetch", "read_result"}


def test_max_repeats_sets_the_repeated_call_threshold(cli, model):
    model.script = lambda body: build_call_reply("list_files")
    invocation = cli(
        "run Hi --tools read --max-repeats 2 --expect loop_detected --json", *model.flags
    )
    assert len(json.loads(invocation.stdout)["receipts"]) == 2


def test_stored_price_is_dropped_when_the_model_changes(cli, model):
    cli("run Hi --run-id a --price 1000,1000 --usd 0.001", *model.flags, status=1)
    assert "pass --price INPUT,OUTPUT" in cli("resume a --model openai-chat:other", status=2).stderr
