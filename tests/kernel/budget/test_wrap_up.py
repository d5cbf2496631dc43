"""The wrap-up: a final reply without tool calls, requested when a run reaches a limit."""

import pytest

from agentloop import Budget, Compacted, Usage
from agentloop.testing import Fault, Reply, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.budget.support import PROSE, create_work_tools
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model, run_script


async def test_wrap_up_is_last_turn_and_does_not_affect_resume():
    harness = Harness(
        make_tool_calling_model(), tools=create_work_tools(), budget=Budget(turns=3), wrap_up=True
    )
    result = await harness.run()
    assert (result.termination.kind, result.termination.detail.used) == ("max_turns", 3)
    assert (result.text, result.output, len(harness.requests)) == ("My best answer.", None, 3)
    assert (await harness.run()).text == "My best answer."
    assert len(harness.requests) == 3
    await harness.run(budget=Budget(turns=5))
    assert [request.allow_tools for request in harness.requests[3:]] == [True, True, False]
    assert "final answer" not in get_request_text(harness.requests[3]) + harness.result.to_json()


async def test_wrap_up_truncates_result_that_exceeds_budget():
    harness = Harness(
        make_tool_calling_model(),
        tools=[fake_tool("work", PROSE * 40)],
        budget=Budget(tokens=5000),
        wrap_up=True,
    )
    result = await harness.run()
    assert (result.text, result.receipts[0].truncated) == ("My best answer.", True)
    assert [entry.trigger for entry in harness.get_events(Compacted)] == ["budget"]
    assert 2500 < result.usage.total_tokens <= 5000


async def test_wrap_up_request_stays_within_context_window():
    tools = [fake_tool("work", PROSE, read_only=True)]
    script = [[call("work")] * 20, "My best answer."]
    harness = await run_script(
        script, tools=tools, budget=Budget(turns=2), wrap_up=True, context_window=4000
    )
    assert (harness.result.text, len(harness.get_events(Compacted))) == ("My best answer.", 1)
    assert count_input_tokens(harness.requests[-1]) + harness.requests[-1].max_tokens < 4000


async def test_wrap_up_never_exceeds_turn_limit():
    harness = await run_script(
        [call("work")], tools=create_work_tools(), budget=Budget(turns=1), wrap_up=True
    )
    assert harness.result.termination.kind == "max_turns"


async def test_wrap_up_follows_reply_truncated_by_budget():
    script = [
        call("work"),
        "",
        Reply("Hal", finish="length", usage=Usage(700, 900)),
        "My best answer.",
    ]
    harness = await run_script(
        script, tools=create_work_tools(), budget=Budget(tokens=8000), wrap_up=True
    )
    assert harness.result.termination.kind == "budget_exhausted"
    assert harness.result.text == "My best answer."


@pytest.mark.parametrize("budget", [Budget(turns=1), Budget(model_calls=1)])
async def test_first_call_is_never_replaced_by_wrap_up(budget):
    assert (
        await run_script(["Done."], tools=create_work_tools(), budget=budget, wrap_up=True)
    ).result.output == "Done."


async def test_failed_wrap_up_leaves_termination_unchanged():
    script = [Reply("So far.", [call("work")]), Fault("auth", "No.", 401)]
    result = (
        await run_script(script, tools=create_work_tools(), budget=Budget(turns=2), wrap_up=True)
    ).result
    assert (result.termination.kind, result.text) == ("max_turns", "So far.")


async def test_wrap_up_does_not_require_tool_results():
    options = {"output": int, "budget": Budget(turns=2), "wrap_up": True}
    assert (await run_script(["Soon.", "7"], **options)).result.text == "7"
