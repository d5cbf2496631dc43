"""Stores and transcripts written by a release load in every later one. Fixtures never change."""

import json
import shutil
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from agentloop import (
    AgentLoop,
    AttemptEnded,
    AttemptStarted,
    Budget,
    CallFinished,
    Capability,
    Compacted,
    NodeInput,
    NodeSpec,
    Sampled,
    Usage,
    Workflow,
    fold,
)
from agentloop.context import Size
from agentloop.providers import Price
from agentloop.stores import PostgresStore, SqliteStore
from agentloop.testing import (
    ReplayLoop,
    ScriptedProvider,
    Transcript,
    call,
    export_transcript,
    fake_tool,
)
from agentloop.tools import delegate
from tests.stores.support import create_schema_dsn, execute_sql

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
PAGE = "The harbour is busy in the mornings, and quiet by night. "
DIGITS = "".join(f"{index * 7919 % 100_000:05}" for index in range(4000))


class Note(BaseModel):
    title: str


def build_harbor_job(**overrides):
    """Return the input of the run in `runs.db` and `postgres.sql`."""
    publish = fake_tool("publish", "Published.", approval=True)
    writer = NodeSpec("writer", tools=[publish], output=Note)
    read = fake_tool("read", PAGE * 200, PAGE * 20, read_only=True)
    lead = NodeSpec("lead", instructions="Be brief.", tools=[read, delegate(writer)])
    return NodeInput(
        lead,
        "Write about the harbour.",
        run_id="harbour",
        context="For the café's newsletter.",
        workflow=Workflow("issue", "article", 3, {"plan": ["read", "write"]}),
        capability=Capability(tools=["read", "writer", "publish"]),
        **overrides,
    )


def build_digits_job():
    """Return the input of the run in `sample.db` and `sample-transcript.json`."""
    spec = NodeSpec("reader", tools=[fake_tool("read", DIGITS)])
    return NodeInput(spec, "Read the digits.", run_id="digits", budget=Budget(tokens=15_000))


def copy_sqlite_store(file_name, directory):
    return SqliteStore(shutil.copy(FORMAT_1_DIRECTORY / file_name, directory))


def filter_entries(entries, entry_type):
    return [entry for entry in entries if isinstance(entry, entry_type)]


async def list_statuses(store):
    return [(run.run_id, run.status) for run in await store.runs()]


@pytest.fixture(params=["sqlite", "postgres"])
def harbor_store(request, tmp_path):
    """An unopened store with a run that is paused in a child, after a compaction."""
    if request.param == "sqlite":
        return copy_sqlite_store("runs.db", tmp_path)
    dsn = create_schema_dsn(request.getfixturevalue("postgres"))
    execute_sql(dsn, (FORMAT_1_DIRECTORY / "postgres.sql").read_text())
    return PostgresStore(dsn)


async def test_paused_run_loads_completely(harbor_store):
    async with harbor_store as store:
        assert await list_statuses(store) == [("harbour", "awaiting_approval")]
        entries = await store.load("harbour")
        balance = await store.balance("newsletter")
        text_key = filter_entries(entries, CallFinished)[0].text_key
        assert await store.get_text("harbour", text_key) == PAGE * 200

    assert Counter(entry.run_id for entry in entries) == {"harbour": 58, "harbour/13": 14}
    (compaction,) = filter_entries(entries, Compacted)
    assert (compaction.before, compaction.after, compaction.stubbed) == (2965, 1045, 13)

    paused = fold(entries)
    assert [receipt.status for receipt in paused.receipts] == ["ok"] * 12 + ["pending"]
    cost = Decimal("0.061731")
    assert paused.usage == Usage(20_257, 64, model_calls=15, tool_calls=14, cost_usd=cost)
    (pending,) = paused.pending
    assert (pending.path, pending.tool, pending.arguments) == (("writer",), "publish", {"n": 2})

    assert (balance.spent["usd"], balance.spent["tokens"], balance.held) == (cost, 20_321, {})
    assert {agent: spend["usd"] for agent, spend in balance.by_agent.items()} == {
        "lead": Decimal("0.060867"),
        "writer": Decimal("0.000864"),
    }


async def test_paused_run_resumes_with_its_remembered_approval_and_stored_result(harbor_store):
    read_result = call("read_result", {"call_id": "call_1", "offset": 57 * 100, "length": 57})
    script = [call("publish", {"n": 1}), '{"title": "Harbour"}', read_result, "Done."]
    provider = ScriptedProvider(script, context_window=4000, price=Price(3, 15))
    async with harbor_store as store:
        (pending,) = fold(await store.load("harbour")).pending
        job = build_harbor_job(decisions=[pending.approve()])
        result = await AgentLoop(provider, store=store).run_node(job)
        assert await list_statuses(store) == [("harbour", "completed")]
    (child,) = result.children
    assert (result.output, child.output) == ("Done.", Note(title="Harbour"))
    assert [receipt.permission for receipt in child.receipts] == ["approved"] * 2 + ["remembered"]
    assert result.receipts[-1].result.startswith(PAGE)


async def test_run_with_a_sample_call_loads_completely(tmp_path):
    async with copy_sqlite_store("sample.db", tmp_path) as store:
        assert await list_statuses(store) == [("digits", "provider_error")]
        entries = await store.load("digits")
    assert len(entries) == 12
    for entry_type in (AttemptStarted, AttemptEnded):
        purposes = [entry.purpose for entry in filter_entries(entries, entry_type)]
        assert purposes == ["turn", "sample", "turn"]
    (sampled,) = filter_entries(entries, Sampled)
    assert (sampled.model, sampled.basis) == ("scripted:model", "42d2067dca0e:0")
    assert (sampled.high, sampled.measured) == (5799, Size(19_563, 22_062))

    result = fold(entries)
    assert result.usage == Usage(583, 3, model_calls=2, tool_calls=1)
    assert [receipt.result for receipt in result.receipts] == [DIGITS]
    assert "OK" not in [message.text for message in result.messages]  # the sample call's reply


async def test_run_with_a_sample_call_resumes_without_another_sample(tmp_path):
    provider = ScriptedProvider(["Done."])
    async with copy_sqlite_store("sample.db", tmp_path) as store:
        result = await AgentLoop(provider, store=store).run_node(build_digits_job())
    assert (result.output, result.usage.model_calls, result.usage.tool_calls) == ("Done.", 3, 1)
    (request,) = provider.requests
    assert request.messages[-1].results[0].text == DIGITS


async def test_unsent_attempt_exports_no_answer_step(tmp_path):
    async with copy_sqlite_store("unsent.db", tmp_path) as store:
        (attempt,) = filter_entries(await store.load("unsent"), AttemptEnded)
        transcript = await export_transcript(store, "unsent")
    assert b'"sent"' not in (FORMAT_1_DIRECTORY / "unsent.db").read_bytes()
    assert (attempt.fault.kind, attempt.fault.billable) == ("connection", False)
    steps = json.loads(transcript.dumps())["nodes"]["1"]
    assert [step["type"] for step in steps] == ["task", "model", "limits", "setup", "stop"]


async def test_run_with_an_unsent_attempt_resumes(tmp_path):
    job = NodeInput(NodeSpec("greeter"), "Say hello.", run_id="unsent")
    async with copy_sqlite_store("unsent.db", tmp_path) as store:
        assert await list_statuses(store) == [("unsent", "cancelled")]
        result = await AgentLoop(ScriptedProvider(["Hello."]), store=store).run_node(job)
    assert (result.output, result.usage.model_calls) == ("Hello.", 1)


@pytest.mark.parametrize("file_name", ["transcript.json", "sample-transcript.json"])
def test_transcript_round_trips_unchanged(file_name, tmp_path):
    Transcript.load(FORMAT_1_DIRECTORY / file_name).save(tmp_path / file_name)
    assert (tmp_path / file_name).read_text() == (FORMAT_1_DIRECTORY / file_name).read_text()


async def test_transcript_with_a_child_replays():
    spec = NodeSpec("lead", tools=[delegate(NodeSpec("reader", tools=[fake_tool("read")]))])
    with ReplayLoop(Transcript.load(FORMAT_1_DIRECTORY / "transcript.json")) as loop:
        result = await loop.run_node(NodeInput(spec, "Write about the harbour."))
    assert (result.output, result.children[0].receipts[0].result) == ("Done.", PAGE)


async def test_transcript_with_a_sample_call_replays():
    with ReplayLoop(Transcript.load(FORMAT_1_DIRECTORY / "sample-transcript.json")) as loop:
        result = await loop.run_node(build_digits_job())
    assert (result.output, result.receipts[0].result) == ("Done.", DIGITS)
    assert result.usage == Usage(5661, 5, model_calls=3, tool_calls=1)
