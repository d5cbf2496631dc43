"""Resuming child runs after a pause or an interruption."""

from contextlib import suppress
from functools import partial
from itertools import count
from math import inf
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator

from agentloop import Budget, ToolContext, Tuning, tool
from agentloop.testing import Reply, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_statuses, run_script
from tests.kernel.tool_calls.support import make_child_spec, make_delegate_call


async def run_concurrently(*functions):
    async with anyio.create_task_group() as task_group:
        for function in functions:
            task_group.start_soon(function)


async def run_concurrently_suppressing_errors(*functions):
    async def run_suppressing_errors(function):
        with suppress(BaseException):
            await function()

    await run_concurrently(*(partial(run_suppressing_errors, function) for function in functions))


async def test_pause_in_one_of_two_children_resumes_without_repeating_calls():
    work, publish = fake_tool("work"), fake_tool("publish", approval=True)
    publisher_spec = make_child_spec(
        [call("work"), call("publish"), "Published."], "publisher", tools=[work, publish]
    )
    worker_spec = make_child_spec(
        [Reply(calls=[call("work")], delay=9), "Worked."], "other", tools=[work]
    )
    tools = [delegate(publisher_spec, parallel=True), delegate(worker_spec, parallel=True)]
    harness = Harness(
        [[make_delegate_call("publisher"), make_delegate_call("other")], "Done."], tools=tools
    )
    paused = await harness.run()
    (pending,) = paused.pending
    assert get_statuses(paused) == ["pending", "ok"]
    assert pending.run_id == "r"
    assert pending.path == ("publisher",)
    completed = await harness.run(decisions=[pending.approve()])
    assert [child_result.output for child_result in completed.children] == ["Published.", "Worked."]
    assert len(work.function.calls) == 2
    assert len(publish.function.calls) == 1
    assert completed.usage.model_calls == 7


async def test_reentered_tool_receives_results_of_completed_children():
    first_spec = make_child_spec(["One."], "first")
    second_spec = make_child_spec(
        [call("publish"), "Two."], "second", tools=[fake_tool("publish", approval=True)]
    )

    @tool(idempotent=True)
    async def run_children(ctx: ToolContext[None]) -> list[str]:
        return [(await ctx.run_child(spec, "Go.")).unwrap() for spec in (first_spec, second_spec)]

    harness = Harness([call("run_children"), "Done."], tools=[run_children])
    completed = await harness.run(decisions=[(await harness.run()).pending[0].approve()])
    assert completed.receipts[0].result == '["One.","Two."]'
    assert [child_result.run_id for child_result in completed.children] == ["r/1", "r/1.2"]


@pytest.mark.parametrize("kind", ["cancelled", "budget_exhausted"])
async def test_children_terminate_and_resume_with_their_parent(kind):
    write = fake_tool("write", delay=inf)
    spec = make_child_spec([call("write"), "Unsure."], tools=[write])
    harness = Harness(
        [make_delegate_call(), "Done."], tools=[delegate(spec)], budget=Budget(seconds=5)
    )
    task_count = len(anyio.get_running_tasks())
    async with harness.loop.stream(harness.job) as run:
        await anyio.sleep(1 if kind == "cancelled" else 9)
    assert [node_result.termination.kind for node_result in (run.result, *run.result.children)] == [
        kind
    ] * 2
    assert len(anyio.get_running_tasks()) == task_count
    completed = await harness.run(budget=None)
    assert completed.output == "Done."
    assert get_statuses(completed.children[0]) == ["unknown"]
    assert len(write.function.calls) == 1


async def test_new_child_requires_approval_to_repeat_an_interrupted_childs_write():
    write = fake_tool("write", delay=inf)
    spec = make_child_spec([call("write")] * 2, tools=[write], budget=Budget(seconds=5))
    harness = await run_script(
        [make_delegate_call(), make_delegate_call()],
        tools=[delegate(spec)],
        tuning=Tuning(max_depth=1),
    )
    assert (harness.result.pending[0].node_id, len(write.function.calls)) == ("r/2", 1)


async def test_repeating_an_interrupted_delegation_requires_approval():
    spec = make_child_spec([call("send"), Reply(delay=inf)], tools=[fake_tool("send")])
    first_harness = await run_script(
        [make_delegate_call()], tools=[delegate(spec)], budget=Budget(seconds=5)
    )
    later_harness = await run_script(
        [make_delegate_call()], tools=[delegate(spec)], history=first_harness.result.messages
    )
    assert get_statuses(later_harness.result) == ["pending"]


@pytest.mark.parametrize("run_all", [run_concurrently, run_concurrently_suppressing_errors])
async def test_concurrent_children_finish_or_pause_and_are_matched_on_resume_in_any_order(run_all):
    send, publish = fake_tool("send", delay=9), fake_tool("publish", approval=True)

    def reply_to(request):
        return call(request.messages[0].text) if len(request.messages) == 1 else "Did it."

    spec, delays = make_child_spec(reply_to, tools=[send, publish]), [0, 1]

    @tool(idempotent=True)
    async def run_children(ctx: ToolContext[None]) -> None:
        async def start_child(delay, prompt):
            await anyio.sleep(delay)
            await ctx.run_child(spec, prompt)

        await run_all(
            partial(start_child, delays[0], "send"), partial(start_child, delays[1], "publish")
        )

    harness = Harness([call("run_children"), "Done."], tools=[run_children])
    paused = await harness.run()
    assert [get_statuses(child_result) for child_result in paused.children] == [["ok"], ["pending"]]
    delays.reverse()
    completed = await harness.run(decisions=[paused.pending[0].approve()])
    assert [child_result.output for child_result in completed.children] == ["Did it."] * 2
    assert len(send.function.calls) == 1


async def test_child_with_writes_is_not_restarted_with_a_different_prompt():
    send, task_numbers = fake_tool("send"), count()
    spec = make_child_spec(
        [call("send"), call("publish")], tools=[send, fake_tool("publish", approval=True)]
    )

    @tool(idempotent=True)
    async def run_new_task(ctx: ToolContext[None]) -> None:
        await ctx.run_child(spec, f"Task {next(task_numbers)}.")

    harness = Harness([call("run_new_task"), "Done."], tools=[run_new_task])
    completed = await harness.run(decisions=[(await harness.run()).pending[0].approve()])
    assert get_statuses(completed) == ["unknown"]
    assert len(completed.children) == 1
    assert len(send.function.calls) == 1


async def test_stored_child_output_that_fails_validation_is_loaded_as_json():
    is_valid = [True]
    output_type = Annotated[int, AfterValidator(lambda value: -value if is_valid[0] else int("x"))]
    harness = await run_script(
        [make_delegate_call(), "Done."],
        tools=[delegate(make_child_spec(["3"], output=output_type))],
    )
    is_valid[0] = False
    assert harness.result.children[0].output == -3
    assert (await harness.fold_stored_journal()).children[0].output == 3


async def test_delegation_that_pauses_and_then_fails_is_not_an_unresolved_write():
    tools = [fake_tool("publish", approval=True)]
    spec = make_child_spec([call("publish"), "Found."], tools=tools, budget=Budget(turns=1))
    harness = Harness([make_delegate_call(), make_delegate_call(), "Done."], tools=[delegate(spec)])
    completed = await harness.run(decisions=[(await harness.run()).pending[0].approve()])
    assert get_statuses(completed) == ["error", "ok"]
