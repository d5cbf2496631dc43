"""Resuming a run from its journal."""

from math import inf
from types import MappingProxyType

import anyio
import pytest
from pydantic import BaseModel

from agentloop import (
    AgentLoop,
    AttemptStarted,
    Budget,
    Message,
    MisuseError,
    NodeSpec,
    RunStarted,
    SharedBudget,
    ToolContext,
    Workflow,
    fold,
    tool,
)
from agentloop.stores import MemoryStore
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


async def copy_journal(harness, store):
    """Copy the journal to `store`, to simulate a worker crash at the time of this call."""
    await store.append("r", 0, await harness.loop.store.load("r"))


def test_folding_an_empty_journal_raises():
    with pytest.raises(MisuseError, match="empty"):
        fold([])


async def test_completed_run_returns_its_stored_result_without_a_model_call():
    harness = await run_script(["[1]"], output=list[int])
    first_result = harness.result
    assert await harness.run() == first_result
    assert len(harness.requests) == 1
    assert len(await harness.loop.store.load("r")) == first_result.revision


async def test_stopped_run_resumes_with_a_new_spec():
    harness = await run_script([call("work"), Fault("auth", "No.", 401)], tools=[fake_tool("work")])
    with ScriptedProvider(["Done."], name="other:model") as other_model:
        result = await harness.run(spec=NodeSpec("main", instructions="New.", model=other_model))
    assert (result.output, get_statuses(result)) == ("Done.", ["ok"])


@pytest.mark.parametrize(
    ("changed_fields", "field_name"),
    [
        ({"spec": NodeSpec("other")}, "spec name"),
        ({"spec": NodeSpec("main", output=int)}, "output type"),
        ({"prompt": "Other."}, "prompt"),
        ({"context": "Other."}, "context"),
        ({"history": [Message.user("Other.")]}, "history"),
        ({"workflow": Workflow("w", revision=2)}, "workflow snapshot"),
    ],
)
async def test_reusing_a_run_id_with_different_input_raises(changed_fields, field_name):
    harness = await run_script(["Done."], workflow=Workflow("w"))
    with pytest.raises(MisuseError, match=f"another {field_name};"):
        await harness.run(**changed_fields)


async def test_newer_journal_format_is_rejected():
    harness = Harness([])
    await harness.loop.store.append(
        "r", 0, [RunStarted(run_id="r", name="main", prompt=Message.user("x"), format=2)]
    )
    with pytest.raises(MisuseError, match="format 2"):
        await harness.run()


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_executions"),
    [({}, "unknown", 1), ({"idempotent": True}, "ok", 2), ({"read_only": True}, "ok", 2)],
)
async def test_only_read_only_and_idempotent_calls_are_repeated_after_a_crash(
    options, expected_status, expected_executions
):
    store, idempotency_keys = MemoryStore(), []

    @tool(**options)
    async def second(ctx: ToolContext[None]) -> None:
        idempotency_keys.append(ctx.idempotency_key)
        if len(idempotency_keys) == 1:
            await copy_journal(harness, store)

    first, third = fake_tool("first"), fake_tool("third")
    harness = Harness(
        [[call("first"), call("second"), call("third")], "Done."], tools=[first, second, third]
    )
    await harness.run()
    assert "has not ended" in fold(await store.load("r")).termination.message
    resumed = await run_script(["Done."], tools=[first, second, third], store=store)
    assert get_statuses(resumed.result) == ["ok", expected_status, "ok"]
    assert resumed.result.usage.tool_calls == 3
    assert len(first.function.calls) == 1
    assert idempotency_keys == idempotency_keys[:1] * expected_executions
    assert len(third.function.calls) == 2


async def test_interrupted_write_remains_unknown_if_its_retry_is_denied():
    tools = [fake_tool("write", delay=inf, idempotent=True)]
    harness = await run_script([call("write")], tools=tools, budget=Budget(seconds=1))
    resumed = await run_script(
        ["Done."], tools=tools, store=harness.loop.store, policy=lambda call: "deny"
    )
    assert get_statuses(resumed.result) == ["unknown"]


async def test_second_writer_supersedes_the_first_and_charges_its_in_flight_call():
    work, shared_budgets = fake_tool("work"), [SharedBudget("team", Budget(tokens=50_000))]
    harness = Harness(
        [Reply(calls=[call("work")], delay=9)], tools=[work], shared_budgets=shared_budgets
    )
    second_loop = AgentLoop(ScriptedProvider(["Done."]), store=harness.loop.store)
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(harness.run)
        await anyio.sleep(1)
        reservation = harness.get_events(AttemptStarted)[0].hold
        assert (await harness.fold_stored_journal()).usage == reservation
        result = await second_loop.run_node(harness.job)
    assert (harness.result.termination.kind, work.function.calls) == ("superseded", [])
    assert (result.output, result.usage.estimated_tokens) == ("Done.", reservation.total_tokens)
    assert await harness.fold_stored_journal() == result
    balance = await harness.loop.store.balance("team")
    assert (balance.spent["tokens"], balance.held) == (result.usage.total_tokens, {})


async def test_write_intent_is_synced_before_execution():
    log = []

    class SyncRecordingStore(MemoryStore):
        async def append(self, run_id, revision, entries, *, sync=False):
            await super().append(run_id, revision, entries, sync=sync)
            log.extend([entries[-1].tool] if sync else [])

    @tool
    async def write() -> None:
        log.append("ran")

    tools = [write, fake_tool("read", read_only=True)]
    await run_script(
        [[call("read"), call("write")], "Done."], tools=tools, store=SyncRecordingStore()
    )
    assert log == ["write", "ran"]


def test_workflow_snapshot_is_independent_of_set_order():
    class Tags(BaseModel):
        tags: set[int]

    async def get_stored_artifacts(*tags):
        workflow = Workflow("w", artifacts=MappingProxyType({"a": [Tags(tags=set(tags))]}))
        return (await run_script(["Done."], workflow=workflow)).events[0].workflow["artifacts"]

    assert list({0, 8}) != list({8, 0})
    assert (
        anyio.run(get_stored_artifacts, 0, 8)
        == anyio.run(get_stored_artifacts, 8, 0)
        == {"a": [{"tags": [0, 8]}]}
    )


async def test_interrupted_write_remains_unknown_if_the_run_stops_before_its_retry():
    class SlowAppendStore(MemoryStore):
        async def append(self, *arguments, **options):
            await anyio.sleep(1)
            await super().append(*arguments, **options)

    write = fake_tool("write", delay=inf, idempotent=True)
    harness = await run_script(
        [call("write")], tools=[write], store=SlowAppendStore(), budget=Budget(seconds=5)
    )
    assert get_statuses(await harness.run(budget=Budget(seconds=5.5))) == ["unknown"]
    assert len(write.function.calls) == 1
