"""Lowering `max_tokens` to the remaining budget, and replies that the lower value truncates."""

import pytest

from agentloop import AttemptStarted, Budget, ModelSettings
from agentloop.testing import FakeContext, Reply
from tests.kernel.budget.support import LONG_TEXT, PROSE
from tests.kernel.support import Harness, run_script


async def test_max_tokens_is_lowered_to_remaining_budget():
    # `FakeContext` estimates 100 tokens per message and a constant request overhead.
    harness = Harness(["Done."], budget=Budget(tokens=3000), context_strategy=FakeContext())
    await harness.run()
    (started,) = harness.get_events(AttemptStarted)
    assert (started.hold.total_tokens, started.lowered) == (3000, True)
    assert harness.requests[0].max_tokens == started.hold.output_tokens


@pytest.mark.parametrize(
    ("limit", "prompt", "is_reasoning_model", "expected_calls"),
    [
        (1024, PROSE * 9, False, 1),
        (1023, PROSE * 9, False, 0),
        (100, "Hi.", False, 1),
        (1024, "Hi.", True, 0),
    ],
    ids=["at minimum", "below minimum", "small input", "reasoning"],
)
async def test_request_below_minimum_output_tokens_is_not_sent(
    limit, prompt, is_reasoning_model, expected_calls
):
    harness = Harness(
        ["Done."], prompt=prompt, budget=Budget(output_tokens=limit), reasons=is_reasoning_model
    )
    result = await harness.run()
    assert len(harness.requests) == expected_calls
    assert (result.termination.kind == "completed") == (bool(expected_calls))


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "limit", "expected_calls"),
    [("1 2 " * 100, None, 280, 1), (LONG_TEXT, None, 2900, 0), (LONG_TEXT, 50, 2900, 1)],
    ids=["small input", "below minimum", "explicit max_tokens"],
)
async def test_provider_count_determines_minimum_output_tokens(
    prompt, max_tokens, limit, expected_calls
):
    harness = Harness(
        ["Done."],
        prompt=prompt,
        budget=Budget(tokens=limit),
        settings=ModelSettings(max_tokens=max_tokens),
        counts_tokens=True,
    )
    await harness.run()
    assert len(harness.requests) == expected_calls


async def test_reply_truncated_by_budget_is_regenerated_on_resume():
    harness = Harness([Reply("Hal", finish="length"), "Whole."], budget=Budget(tokens=2000))
    assert (await harness.run()).termination.kind == "budget_exhausted"
    assert harness.result.text == "Hal"
    await harness.run(budget=Budget(tokens=2500))
    assert len(harness.requests) == 1
    assert (await harness.run(budget=Budget(tokens=9000))).messages[1].text == "Whole."
    assert harness.requests[1].max_tokens >= 2 * harness.requests[0].max_tokens


async def test_truncated_reply_requires_double_max_tokens_even_with_provider_count():
    script = [Reply("Hal", finish="length")]
    harness = await run_script(script, budget=Budget(tokens=2000), counts_tokens=True)
    assert harness.result.termination.kind == "budget_exhausted"
