"""Enforcement of token, cost and call limits, and the terminations that they cause."""

from decimal import Decimal

import anyio
import pytest

from agentloop import Budget, ModelSettings, RunOpened, Usage
from agentloop.testing import Reply, call, fake_tool
from agentloop.values.usage import Price
from tests.kernel.budget.support import PRICE, GreedyModel, create_work_tools
from tests.kernel.support import Harness, get_statuses, make_tool_calling_model, run_script


@pytest.mark.parametrize("omits_usage", [False, True])
@pytest.mark.parametrize("wrap_up", [False, True])
@pytest.mark.parametrize(
    ("key", "limit", "get_amount"),
    [
        ("tokens", 20_000, lambda usage: usage.total_tokens),
        ("input_tokens", 9000, lambda usage: usage.input_tokens),
        ("output_tokens", 5700, lambda usage: usage.output_tokens),
        ("model_calls", 3, lambda usage: usage.model_calls),
        ("usd", Decimal("0.1"), PRICE.compute_cost),
    ],
)
async def test_billed_usage_stays_within_limit(key, limit, get_amount, wrap_up, omits_usage):
    model = GreedyModel(omits_usage)
    harness = Harness(
        model,
        tools=create_work_tools(),
        budget=Budget(**{key: limit}),
        price=PRICE,
        wrap_up=wrap_up,
    )
    result = await harness.run()
    detail = result.termination.detail
    assert result.termination.kind == "budget_exhausted"
    assert (detail.key, detail.limit, detail.scope) == (key, limit, "run:r")
    assert get_amount(model.billed_usage) <= detail.used <= limit < 3 * detail.used
    assert (detail.used == get_amount(model.billed_usage)) or omits_usage
    assert f"raise Budget({key}=)" in result.termination.message
    assert (bool(result.text), result.overspent, result.output) == (True, (), None)
    assert harness.requests[-1].allow_tools is not wrap_up
    assert all(harness.get_extension_flags())


async def test_final_reply_that_exhausts_budget_completes():
    result = (
        await run_script([Reply("Done.", usage=Usage(9, 491))], budget=Budget(tokens=500))
    ).result
    assert (result.output, result.overspent) == ("Done.", ())


@pytest.mark.parametrize("calls", [[], [call("work")]])
async def test_reply_exceeding_max_tokens_is_reported_as_overspend_and_stops_run(calls):
    tools = create_work_tools()
    harness = await run_script(
        [Reply("Long.", calls, usage=Usage(50, 9000))], tools=tools, budget=Budget(tokens=5000)
    )
    assert [
        (overspend.key, overspend.limit, overspend.used) for overspend in harness.result.overspent
    ] == [("tokens", 5000, 9050)]
    assert harness.result.termination.kind == ("budget_exhausted" if calls else "completed")
    assert tools[0].function.calls == []


async def test_tool_calls_beyond_limit_are_skipped_until_resume():
    tools = [fake_tool("work", read_only=True)]
    batch = [call("work", {"n": n}) for n in range(3)]
    harness = Harness([batch, "Done."], tools=tools, budget=Budget(tool_calls=2))
    result = await harness.run()
    assert result.termination.detail.key == "tool_calls"
    assert get_statuses(result) == ["ok", "ok", "skipped"]
    assert get_statuses(await harness.run(budget=Budget(tool_calls=3))) == ["ok"] * 3
    assert len(tools[0].function.calls) == 3


async def test_calls_per_tool_pattern_limits_all_matching_tools():
    tools = [fake_tool(name) for name in ("search_web", "search_docs", "other")]
    tool_names = ["search_web", "other", "search_docs", "other", "search_web"]
    script = [[call(name) for name in tool_names], "My best answer.", "Done."]
    budget = Budget(calls_per_tool={"search_*": 2})
    harness = Harness(script, tools=tools, defaults=budget, wrap_up=True)
    result = await harness.run()
    detail = result.termination.detail
    assert (detail.key, detail.pattern, detail.used) == ("calls_per_tool", "search_*", 2)
    assert (get_statuses(result), result.text) == (["ok"] * 4 + ["skipped"], "My best answer.")
    await harness.run(budget=Budget(calls_per_tool=None))
    assert harness.get_events(RunOpened)[-1].limits == {"turns": 100}


async def test_reexecuted_tool_call_is_counted_once():
    tools = [fake_tool("work", read_only=True, delay=2)]
    harness = Harness([call("work"), "Done."], tools=tools, budget=Budget(tool_calls=1))
    with anyio.move_on_after(1):
        await harness.run()
    assert (get_statuses(await harness.run()), len(tools[0].function.calls)) == (["ok"], 2)


@pytest.mark.parametrize(
    ("budget", "expected_key"),
    [
        (Budget(usd=0.01, tokens=1000, turns=1), "usd"),
        (Budget(tokens=1000, turns=1), "tokens"),
        (Budget(turns=1), "turns"),
    ],
)
async def test_simultaneously_exceeded_limits_are_reported_by_priority(budget, expected_key):
    script = [Reply(calls=[call("work")] * 2, usage=Usage(400, 500))]
    harness = await run_script(
        script,
        tools=create_work_tools(),
        budget=budget,
        price=Price(10, 10),
        settings=ModelSettings(max_tokens=500),
    )
    assert harness.result.termination.detail.key == expected_key


@pytest.mark.parametrize(
    ("budget", "expected_text"),
    [
        (Budget(calls_per_tool={"w*": 1}), "1 of 1 calls_per_tool['w*'] and the next step does"),
        (Budget(seconds=1.5), "1.5 of 1.5 seconds and the work is unfinished"),
    ],
)
async def test_termination_message_names_limit_and_reason(budget, expected_text):
    result = await Harness(
        make_tool_calling_model(), tools=[fake_tool("work", delay=1)], budget=budget
    ).run()
    assert expected_text in result.termination.message


async def test_usage_does_not_carry_over_to_next_run():
    harness = Harness(GreedyModel(), tools=create_work_tools(), budget=Budget(tokens=9000))
    first, second = await harness.run(), await harness.run(run_id="next")
    assert first.usage.model_calls == second.usage.model_calls > 1
