"""Pausing a run for approval and resuming it with decisions."""

import pickle
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import AfterValidator, FilePath

from agentloop import (
    AgentLoop,
    ApprovalRequested,
    Budget,
    MisuseError,
    NodeInput,
    NodeResult,
    NodeSpec,
    tool,
)
from agentloop.stores import MemoryStore
from agentloop.testing import ScriptedProvider, call, fake_tool
from tests.kernel.support import Harness, get_statuses
from tests.kernel.tool_calls.support import make_approval_harness, make_publish_call


async def test_paused_run_resumes_without_repeating_calls():
    harness, published = make_approval_harness([call("write"), make_publish_call(), call("read")])
    paused = await harness.run()
    (pending,) = NodeResult.from_json(paused.to_json()).pending
    assert paused.termination.kind == "awaiting_approval"
    assert get_statuses(paused) == ["ok", "pending", "pending"]
    assert (pending.tool, pending.arguments, published) == ("publish", {"n": 1}, [])
    assert (await harness.run()).pending == paused.pending
    decision = pickle.loads(pickle.dumps(pending.approve()))
    completed = await harness.run(decisions=[decision])
    assert [(receipt.status, receipt.permission) for receipt in completed.receipts] == [
        ("ok", "allowed"),
        ("ok", "approved"),
        ("ok", "allowed"),
    ]
    assert await harness.run(decisions=[decision]) == completed
    assert (published, len(harness.requests), completed.usage.tool_calls) == ([{"n": 1}], 2, 3)
    assert len(harness.get_events(ApprovalRequested)) == 1


async def test_pending_read_blocks_later_writes_but_not_concurrent_reads():
    harness, _ = make_approval_harness([call("peek"), call("read"), call("write")])
    assert get_statuses(await harness.run()) == ["pending", "ok", "pending"]


async def test_partial_decisions_are_accepted_and_each_applies_to_its_own_call():
    harness, published = make_approval_harness(
        [make_publish_call(1, "same"), make_publish_call(2, "same"), make_publish_call(3, "same")]
    )
    first, second, third = (await harness.run()).pending
    result = await harness.run(decisions=[first.approve(), third.approve()])
    assert (result.pending, published) == ((second,), [{"n": 1}])
    result = await harness.run(decisions=[second.deny("Not that one.")])
    assert (get_statuses(result), published) == (["ok", "denied", "ok"], [{"n": 1}, {"n": 3}])
    assert result.receipts[1].result == "The call was denied and did not run: Not that one."


@pytest.mark.parametrize("slice_step", [1, -1])
async def test_denial_overrides_approval_of_the_same_call(slice_step):
    harness, published = make_approval_harness(make_publish_call())
    (pending,) = (await harness.run()).pending
    result = await harness.run(decisions=[pending.approve(), pending.deny()][::slice_step])
    assert (get_statuses(result), published) == (["denied"], [])


@pytest.mark.parametrize(
    ("changed_fields", "message"),
    [
        ({"arguments": {"n": 2}}, "never asked"),
        ({"call_id": "call_2"}, "never asked"),
        ({"node_id": "other"}, "holds no run"),
        ({"run_id": "other"}, "decisions of one run"),
    ],
)
async def test_decision_for_different_arguments_call_or_run_is_rejected(changed_fields, message):
    harness, published = make_approval_harness(make_publish_call())
    paused = await harness.run()
    with pytest.raises(MisuseError, match=message):
        await harness.run(
            decisions=[
                paused.pending[0].approve(),
                replace(paused.pending[0], **changed_fields).approve(),
            ]
        )
    assert (published, await harness.fold_stored_journal()) == ([], paused)


async def test_default_store_retains_only_paused_runs_and_runs_with_explicit_ids():
    spec = NodeSpec("main", tools=[fake_tool("publish", approval=True)])
    loop = AgentLoop(ScriptedProvider(["Gone.", "Named.", make_publish_call(), "Done."]))
    await loop.run_node(NodeInput(spec, "Go."))
    assert await loop.store.runs() == []
    await loop.run_node(NodeInput(spec, "Go.", run_id="named"))
    paused = await loop.run_node(NodeInput(spec, "Go."))
    assert {info.run_id: info.status for info in await loop.store.runs()} == {
        "named": "completed",
        paused.run_id: "awaiting_approval",
    }
    completed = await loop.run_node(NodeInput(spec, "Go.", decisions=[paused.pending[0].approve()]))
    assert (completed.run_id, completed.output) == (paused.run_id, "Done.")


async def test_remembered_approval_applies_to_same_arguments_and_scope_unless_policy_denies():
    store = MemoryStore()
    harness, _ = make_approval_harness(
        make_publish_call(),
        make_publish_call(),
        make_publish_call(2),
        store=store,
        approval_scope="ann",
    )
    result = await harness.run(decisions=[(await harness.run()).pending[0].approve(remember=True)])
    assert [receipt.permission for receipt in result.receipts] == ["approved", "remembered", None]
    for run_id, scope, policy, expected_status in [
        ("a", "ann", None, "ok"),
        ("b", "bob", None, "pending"),
        ("c", None, None, "pending"),
        ("d", "ann", lambda call: "deny", "denied"),
        ("e", "ann", lambda call: "ask", "ok"),
    ]:
        other_harness, _ = make_approval_harness(
            make_publish_call(), store=store, approval_scope=scope, policy=policy, run_id=run_id
        )
        assert get_statuses(await other_harness.run()) == [expected_status]


async def test_policy_and_pending_call_receive_validated_arguments():
    @tool(approval=True)
    async def wipe(dry_run: bool, disk: Annotated[str, AfterValidator(lambda _: object())]): ...

    policy_arguments = []
    policy = lambda call: policy_arguments.append(call.arguments) or "allow"  # noqa: E731
    harness = Harness(
        [call("wipe", {"dry_run": "false", "disk": "a"}), "Done."], tools=[wipe], policy=policy
    )
    (pending,) = (await harness.run()).pending
    assert policy_arguments == [pending.arguments] == [{"dry_run": False, "disk": "a"}]
    assert get_statuses(await harness.run(decisions=[pending.deny(None)])) == ["denied"]


async def test_sink_that_redacts_arguments_does_not_affect_the_call():
    def redact_arguments(event):
        if isinstance(event, ApprovalRequested):
            event.call.arguments.clear()

    harness, published = make_approval_harness(make_publish_call(), on_event=redact_arguments)
    await harness.run(decisions=[(await harness.run()).pending[0].approve()])
    assert published == [{"n": 1}]


async def test_blocked_call_is_validated_after_preceding_calls_finish(tmp_path):
    @tool(approval=True)
    async def create_file() -> None:
        (tmp_path / "new").touch()

    @tool(read_only=True)
    async def read_file(path: FilePath) -> None: ...

    harness = Harness(
        [[call("create_file"), call("read_file", {"path": str(tmp_path / "new")})], "Done."],
        tools=[create_file, read_file],
    )
    assert (
        get_statuses(await harness.run(decisions=[(await harness.run()).pending[0].approve()]))
        == ["ok"] * 2
    )


async def test_default_store_retains_only_the_16_latest_runs_completed_by_decisions():
    spec = NodeSpec("main", tools=[fake_tool("publish", approval=True)])
    loop = AgentLoop(
        ScriptedProvider(
            lambda request: make_publish_call() if len(request.messages) == 1 else "Done."
        )
    )
    for _ in range(20):
        (pending,) = (await loop.run_node(NodeInput(spec, "Go."))).pending
        node_input = NodeInput(spec, "Go.", decisions=[pending.approve()])
        assert await loop.run_node(node_input) == await loop.run_node(node_input)
    assert len(await loop.store.runs()) == 16


async def test_wrap_up_is_skipped_while_a_call_awaits_approval():
    harness, _ = make_approval_harness(
        [call("peek"), call("read"), call("read")], budget=Budget(tool_calls=1), wrap_up=True
    )
    assert (await harness.run()).termination.kind == "budget_exhausted"
    assert len(harness.requests) == 1
    assert (await harness.run(budget=None)).pending[0].tool == "peek"
