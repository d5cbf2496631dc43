"""Child runs: results, concurrency, restrictions and lifetime."""

from math import inf

import anyio
import pytest
from pydantic import BaseModel

from agentloop import AttemptEnded, Budget, TextDelta, ToolContext, ToolError, Usage, Workflow, tool
from agentloop.testing import Reply, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model, run_script
from tests.kernel.tool_calls.support import make_child_spec, make_delegate_call


class Finding(BaseModel):
    score: int


async def test_child_has_its_own_model_history_and_output_and_adds_usage_to_its_parent():
    @tool(read_only=True)
    async def peek(ctx: ToolContext[str]) -> str:
        return f"{ctx.deps} {ctx.workflow.id} {ctx.run_id}"

    spec = make_child_spec([call("peek"), '{"score": 3}'], tools=[peek], output=Finding)
    harness = await run_script(
        [make_delegate_call(), "Done."], tools=[delegate(spec)], deps="deps", workflow=Workflow("w")
    )
    (child_result,) = harness.result.children
    assert child_result.output == Finding(score=3)
    assert child_result.receipts[0].result == "deps w r/1"
    assert get_request_text(spec.model.requests[0]) == "Look."
    assert [receipt.result for receipt in harness.result.receipts] == ['{"score": 3}']
    assert harness.result.usage == sum(
        (event.usage for event in harness.get_events(AttemptEnded)), Usage(tool_calls=2)
    )
    assert {(event.run_id, event.path) for event in harness.get_events(AttemptEnded)} == {
        ("r", ()),
        ("r/1", ("child",)),
    }


@pytest.mark.parametrize("stream_text", [False, True])
async def test_child_text_is_streamed_only_with_stream_text(stream_text):
    harness = await run_script(
        [make_delegate_call(), "Done."],
        tools=[delegate(make_child_spec(["Found."]), stream_text=stream_text)],
    )
    assert harness.get_events(TextDelta) == [
        TextDelta("Found.", "r/1", ("child",))
    ] * stream_text + [TextDelta("Done.", "r")]


@pytest.mark.parametrize(
    ("read_only", "parallel", "expected_seconds"),
    [(True, False, 2), (False, False, 6), (False, True, 2)],
)
async def test_children_run_concurrently_if_read_only_or_parallel(
    read_only, parallel, expected_seconds
):
    spec = make_child_spec(
        lambda request: Reply("Found.", delay=1), tools=[fake_tool("work", read_only=read_only)]
    )
    start_time = anyio.current_time()
    await run_script(
        [[make_delegate_call()] * 3, "Done."], tools=[delegate(spec, parallel=parallel)]
    )
    assert anyio.current_time() - start_time == pytest.approx(expected_seconds)


async def test_incomplete_child_returns_its_termination_and_partial_results():
    spec = make_child_spec(
        make_tool_calling_model(), tools=[fake_tool("work", "A clue.")], budget=Budget(turns=3)
    )
    result = (await run_script([make_delegate_call(), "Done."], tools=[delegate(spec)])).result
    (receipt,) = result.receipts
    assert (receipt.status, result.children[0].termination.kind) == ("error", "max_turns")
    assert all(part in receipt.result for part in ("max_turns", "My best answer.", "A clue."))


async def test_incomplete_child_without_partial_results_returns_an_error():
    spec = make_child_spec([], budget=Budget(tokens=1))
    (receipt,) = (
        await run_script([make_delegate_call(), "Done."], tools=[delegate(spec)])
    ).result.receipts
    assert receipt.result == "Error: child stopped before it had finished (budget_exhausted)."


@pytest.mark.parametrize(
    ("width", "child_count", "expected_error"), [(1, 3, "only 3 deep"), (9, 64, "All 64 agents")]
)
async def test_recursive_fan_out_is_bounded(width, child_count, expected_error):
    @tool(read_only=True, timeout=None)
    async def spawn(ctx: ToolContext[None]) -> None:
        await ctx.run_child(harness.job.spec, "Go.")

    harness = Harness(
        lambda request: [call("spawn")] * width if len(request.messages) == 1 else "Done.",
        tools=[spawn],
    )
    result = await harness.run()
    assert result.output == "Done."
    assert len({event.run_id for event in harness.events}) == child_count + 1
    assert expected_error in result.to_json()


@pytest.mark.parametrize("read_only", [False, True])
async def test_child_cannot_write_under_a_read_only_tool_or_pause_under_a_non_idempotent_one(
    read_only,
):
    publish = fake_tool("publish", approval=True)
    spec = make_child_spec([call("publish"), "Could not."], tools=[publish])

    @tool(read_only=read_only)
    async def run_child_once(ctx: ToolContext[None]) -> str:
        return (await ctx.run_child(spec, "Go.")).receipts[0].result

    (receipt,) = (
        await run_script([call("run_child_once"), "Done."], tools=[run_child_once])
    ).result.receipts
    assert ("may only read" if read_only else "cannot wait") in receipt.result
    assert publish.function.calls == []


async def test_policy_applies_to_children_and_its_exception_fails_the_run_tree():
    work = fake_tool("work", read_only=True)
    blocked_child = make_child_spec([Reply(delay=inf)], "other")
    tools = [delegate(make_child_spec([call("work")], tools=[work])), delegate(blocked_child)]
    harness = await run_script(
        [[make_delegate_call("other"), make_delegate_call()]],
        tools=tools,
        policy=lambda call: 1 / 0 if call.path else "allow",
    )
    assert [
        node_result.termination.kind for node_result in (harness.result, *harness.result.children)
    ] == ["failed"] * 3
    assert work.function.calls == []


async def test_child_is_canceled_when_its_tool_call_returns():
    spec, error_messages = make_child_spec([Reply(delay=inf)]), []

    async def run_detached_children(ctx):
        for _ in range(2):
            with pytest.raises(ToolError) as exc_info:
                await ctx.run_child(spec, "Go.")
            error_messages.append(str(exc_info.value))

    @tool
    async def leak_context(ctx: ToolContext[None]) -> None:
        outer_task_group.start_soon(run_detached_children, ctx)
        await anyio.sleep(1)

    async with anyio.create_task_group() as outer_task_group:
        result = (await run_script([call("leak_context"), "Done."], tools=[leak_context])).result
    assert result.children[0].termination.kind == "cancelled"
    assert error_messages == ["A child can run only while the call that started it lasts."] * 2


async def test_plain_text_member_of_a_union_output_reaches_the_parent_unquoted():
    child = make_child_spec(["Which score?"], output=Finding | str)
    harness = await run_script([make_delegate_call(), "Done."], tools=[delegate(child)])
    assert harness.result.receipts[0].result == "Which score?"
