"""The arguments of `ContextStrategy.plan`, the default plan, and how a plan is applied."""

from dataclasses import replace

import pytest

from agentloop import AttemptStarted, Budget, Compacted, DefaultContext, Message, Usage
from agentloop.context import OldStep, Plan
from agentloop.testing import FakeContext, Reply, call, fake_tool
from tests.kernel.compaction.support import (
    CharacterCountContext,
    build_history,
    build_text,
    build_tool_step,
    create_long_run,
    run_with_strategy,
)
from tests.kernel.support import get_statuses


async def test_target_is_40_percent_of_input_limit_minus_task_and_latest_results():
    strategy = FakeContext()
    harness = await run_with_strategy(
        strategy, history=[*build_history(19), *build_tool_step("new", "ok")], max_context=2000
    )
    ((steps, target),) = strategy.planned
    retained_tokens = harness.get_events(Compacted)[0].before - 1900
    assert (len(steps), target) == (19, int(0.4 * (2000 - retained_tokens)))


async def test_plan_receives_sizes_in_provider_tokens():
    strategy, first_reply = FakeContext(), Reply(calls=[call("work")], usage=Usage(6000, 5))
    options = {"tools": [fake_tool("work")], "history": build_history(20), "max_context": 5000}
    harness = await run_with_strategy(strategy, first_reply, **options)
    scale = harness.get_events(Compacted)[0].before / (
        harness.get_events(AttemptStarted)[0].measured.likely + 200
    )
    ((steps, target),) = strategy.planned
    # The 21 messages are the 20 old steps and the tool result.
    task_tokens = harness.get_events(Compacted)[0].before - 21 * round(100 * scale)
    assert target == int(0.4 * (5000 - task_tokens - 100))
    assert {(step.tokens, step.stubbed_tokens) for step in steps} == {(round(100 * scale),) * 2}


@pytest.mark.parametrize(
    ("step_sizes", "stubbed_tokens", "expected_plan"),
    [
        ([100] * 6, 50, Plan()),
        ([100] * 10, 50, Plan(stub=8)),
        ([100] * 10, 51, Plan(summarise=8)),
        ([100] * 9 + [201], 50, Plan(stub=10)),
    ],
    ids=["within target", "stubs reach target", "stubs exceed target", "latest step too large"],
)
def test_default_plan_retains_latest_steps_and_prefers_stubs(
    step_sizes, stubbed_tokens, expected_plan
):
    assert (
        DefaultContext().plan([OldStep((), size, stubbed_tokens) for size in step_sizes], 600)
        == expected_plan
    )


@pytest.mark.parametrize(
    ("plan", "expected_results"),
    [
        (Plan(summarise=1), "full full full full"),
        (Plan(summarise=3), "full full"),
        (Plan(stub=3), "stub stub full full"),
        (Plan(summarise=2, stub=3), "stub full full"),
        (Plan(summarise=99), ""),
        (Plan(-2, -2), "full full full full"),
    ],
)
async def test_plan_is_applied_to_exactly_the_specified_steps(plan, expected_results):
    steps = [message for n in range(4) for message in build_tool_step(f"c{n}", build_text(100))]
    history = [Message.user("Go."), *steps, Message.assistant("Gone.")]
    harness = await run_with_strategy(
        CharacterCountContext(plan=plan), history=history, max_context=400
    )
    results = [result for message in harness.requests[-1].messages for result in message.results]
    assert [
        "full" if result.text == build_text(100) else "stub" for result in results
    ] == expected_results.split()


async def test_stubs_that_save_no_tokens_do_not_invalidate_cache():
    history = [*build_history(1), *build_tool_step("short", "ok"), Message.assistant("Gone.")]
    harness = await run_with_strategy(
        CharacterCountContext(plan=Plan(stub=3)), history=history, max_context=100
    )
    assert harness.get_events(Compacted) == []


@pytest.mark.parametrize(
    ("history", "replies", "expected_texts"),
    [
        ([Message.user("A"), Message.assistant("B"), Message.user("C")], [], ["A", "B", "C"]),
        ([], [Reply("Soon.", usage=None)], ["Soon."]),
        ([], [Reply("Searching.", finish="pause", usage=None)], []),
    ],
    ids=["history", "correction excluded", "paused reply excluded"],
)
async def test_only_completed_steps_are_passed_to_plan(history, replies, expected_texts):
    strategy = FakeContext(1000, Plan())
    await run_with_strategy(strategy, *replies, "7", history=history, output=int, max_context=2500)
    assert [step.messages[0].text for step in strategy.planned[0][0]] == expected_texts


async def test_steering_makes_preceding_correction_compactable():
    strategy = FakeContext(1000, Plan())
    options = {"output": int, "budget": Budget(turns=1), "max_context": 4500}
    harness = await run_with_strategy(strategy, Reply("Soon.", usage=None), "7", **options)
    async with harness.loop.stream(replace(harness.job, budget=None)) as run:
        run.steer("Be brief.")
        async for _ in run:
            pass
    assert [step.messages[0].role for step in strategy.planned[0][0]] == ["assistant", "user"]


@pytest.mark.parametrize("method_name", ["estimate", "plan"])
async def test_strategy_exception_fails_run(method_name):
    strategy = DefaultContext()
    setattr(strategy, method_name, lambda *arguments: 1 / 0)
    termination = (await create_long_run(context_strategy=strategy).run()).termination
    assert (termination.kind, termination.detail.stage) == ("failed", "context")
    assert "ZeroDivisionError" in termination.message


async def test_tool_result_is_retained_if_strategy_raises_on_it():
    class ResultRejectingContext(DefaultContext):
        def estimate(self, message, model):
            assert message.role != "tool"
            return super().estimate(message, model)

    result = await create_long_run(context_strategy=ResultRejectingContext()).run()
    assert (result.termination.kind, get_statuses(result)) == ("failed", ["ok"])
