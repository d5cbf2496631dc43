"""The effective limit, from the run's budget, the spec's budget, `defaults` and `ceiling`."""

import pytest

from agentloop import Budget, NodeSpec, RunOpened
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, make_tool_calling_model, run_script


@pytest.mark.parametrize(
    ("run_limits", "spec_limits", "default_limits", "ceiling", "expected_limit", "clamped"),
    [
        ({"tokens": 9000}, {"tokens": 5000}, {"tokens": 7000}, {}, 9000, ()),
        ({"turns": 3}, {"tokens": 5000}, {"tokens": 7000}, {}, 5000, ()),
        ({}, {}, {"tokens": 7000}, {"tokens": 8000}, 7000, ()),
        ({"tokens": None}, {"tokens": 5000}, {"tokens": 7000}, {"tokens": None}, None, ()),
        ({"tokens": None}, {}, {}, {"tokens": 8000}, 8000, ("tokens",)),
        ({"tokens": 9000}, {}, {}, {"tokens": 8000}, 8000, ("tokens",)),
        ({}, {}, {}, {"tokens": 8000}, 8000, ("tokens",)),
    ],
)
async def test_effective_limit_follows_precedence(
    run_limits, spec_limits, default_limits, ceiling, expected_limit, clamped
):
    harness = Harness(
        ["Done."],
        budget=Budget(**run_limits),
        defaults=Budget(**default_limits),
        ceiling=Budget(**ceiling),
    )
    await harness.run(spec=NodeSpec("main", budget=Budget(**spec_limits)))
    (opened,) = harness.get_events(RunOpened)
    assert (opened.limits.get("tokens"), harness.result.clamped) == (expected_limit, clamped)


@pytest.mark.parametrize(("ceiling", "expected_turns"), [(2, 2), (500, 100)])
async def test_ceiling_lowers_but_never_raises_default_turn_limit(ceiling, expected_turns):
    harness = Harness(
        make_tool_calling_model(), tools=[fake_tool("work")], ceiling=Budget(turns=ceiling)
    )
    termination = (await harness.run()).termination
    assert termination.detail.limit == expected_turns
    assert ("ceiling" in termination.message) == (ceiling == 2)


async def test_none_disables_default_turn_limit():
    script = [*(call("work", {"n": n}) for n in range(100)), "Done."]
    harness = Harness(script, tools=[fake_tool("work")], budget=Budget(turns=None))
    assert (await harness.loop.run_node(harness.job)).output == "Done."


async def test_limit_equal_to_ceiling_is_not_clamped():
    harness = await run_script(["Done."], budget=Budget(tokens=8000), ceiling=Budget(tokens=8000))
    assert harness.result.clamped == ()
