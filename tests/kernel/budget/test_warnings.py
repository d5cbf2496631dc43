"""`BudgetWarning` events, and the notice that is sent to the model near a limit."""

import pytest

from agentloop import Budget, BudgetWarning, Usage
from agentloop.testing import FakeContext, Reply, call, fake_tool
from tests.kernel.budget.support import PRICE, PROSE, create_work_tools
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model, run_script

LOW_BUDGET_NOTICE = "The budget is running low"


@pytest.mark.parametrize(
    ("budget", "key"),
    [
        (Budget(tokens=60_000), "tokens"),
        (Budget(usd=0.6), "usd"),
        (Budget(turns=20), "turns"),
        (Budget(seconds=20), "seconds"),
    ],
)
async def test_warning_is_emitted_once_and_excluded_from_result(budget, key):
    tools = [fake_tool("work", PROSE[:400], delay=1)]
    harness = Harness(make_tool_calling_model(), tools=tools, budget=budget, price=PRICE)
    result = await harness.run()
    await harness.run()
    assert len(harness.get_events(BudgetWarning)) == 1
    warning = harness.get_events(BudgetWarning)[0]
    assert warning.detail.key == key
    assert 80 <= 100 * warning.detail.used / warning.detail.limit < 90
    notice_counts = [
        get_request_text(request).count(LOW_BUDGET_NOTICE) for request in harness.requests
    ]
    assert (notice_counts[0], notice_counts[-2:]) == (0, [1, 1])
    assert notice_counts == sorted(notice_counts)
    assert all(harness.get_extension_flags())
    assert LOW_BUDGET_NOTICE not in result.to_json()


@pytest.mark.parametrize(
    ("options", "expected_warnings"),
    [
        ({"budget": Budget(turns=10)}, [("turns", 8)]),
        ({"budget": Budget(seconds=10)}, [("seconds", 8)]),
        ({"budget": Budget(turns=3)}, [("turns", 2)]),
        ({"budget": Budget(turns=3), "wrap_up": True}, [("turns", 1)]),
        ({"ceiling": Budget(turns=10)}, [("turns", 8)]),
        ({"ceiling": Budget(tool_calls=500)}, []),
        ({"budget": Budget(model_calls=5)}, []),
    ],
)
async def test_explicit_limit_warns_at_80_percent_or_on_last_turn(options, expected_warnings):
    harness = Harness(make_tool_calling_model(), tools=[fake_tool("work", delay=1)], **options)
    await harness.run()
    assert [
        (event.detail.key, event.detail.used) for event in harness.get_events(BudgetWarning)
    ] == expected_warnings


@pytest.mark.parametrize(("output_tokens", "expected_warnings"), [(7999, 0), (8000, 1)])
async def test_token_limit_warns_at_exactly_80_percent(output_tokens, expected_warnings):
    script = [Reply(calls=[call("work")], usage=Usage(100, output_tokens)), "Done."]
    harness = await run_script(
        script, tools=[fake_tool("work")], budget=Budget(output_tokens=10_000)
    )
    assert len(harness.get_events(BudgetWarning)) == expected_warnings


async def test_last_affordable_call_gets_warning_regardless_of_usage():
    harness = Harness(
        make_tool_calling_model(),
        prompt=PROSE * 20,
        tools=create_work_tools(),
        budget=Budget(tokens=14_000),
    )
    await harness.run()
    (request,) = harness.requests
    assert LOW_BUDGET_NOTICE in get_request_text(request)
    assert harness.get_events(BudgetWarning)[0].detail.used == 0


@pytest.mark.parametrize("wrap_up", [False, True])
async def test_last_call_before_wrap_up_gets_warning(wrap_up):
    options = {"tools": [fake_tool("work")], "context_strategy": FakeContext(3000)}
    harness = await run_script(
        ["Done."], budget=Budget(input_tokens=18_000), wrap_up=wrap_up, **options
    )
    assert ("running low" in get_request_text(harness.requests[0])) == wrap_up


async def test_termination_takes_precedence_over_warning():
    harness = await run_script([], prompt=PROSE * 20, budget=Budget(tokens=100))
    assert harness.result.termination.kind == "budget_exhausted"
    assert harness.get_events(BudgetWarning) == []


async def test_warning_is_emitted_again_for_reused_id_of_deleted_run():
    harness = Harness(lambda _: "Done.", budget=Budget(turns=1))
    await harness.run()
    await harness.loop.store.delete("r")
    await harness.run()
    assert len(harness.get_events(BudgetWarning)) == 2
