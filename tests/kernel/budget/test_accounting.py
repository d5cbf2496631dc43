"""The usage and cost that are charged for each attempt."""

from decimal import Decimal

import pytest

from agentloop import AttemptEnded, AttemptStarted, Usage
from agentloop.testing import Fault, Reply, call
from agentloop.testing.fakes.provider import count_input_tokens
from agentloop.values.usage import Price
from tests.kernel.budget.support import PRICE, PROSE, create_work_tools
from tests.kernel.support import run_script


async def test_missing_usage_is_charged_at_upper_bound_and_marked_as_estimated():
    script = [
        Reply(calls=[call("work", {"text": PROSE})], usage=None),
        Reply("Done.", usage=Usage(700, 2)),
    ]
    harness = await run_script(script, tools=create_work_tools(), price=PRICE)
    unreported, reported = harness.get_events(AttemptEnded)
    assert unreported.usage.input_tokens >= count_input_tokens(harness.requests[0])
    assert unreported.usage.output_tokens >= len(PROSE) // 4
    assert unreported.usage.cost_usd > PRICE.compute_cost(unreported.usage)
    assert (unreported.reported_input, reported.usage.estimated_tokens) == (None, 0)
    assert harness.result.usage.estimated_tokens == unreported.usage.total_tokens


async def test_hidden_reasoning_without_usage_is_charged_full_reservation():
    harness = await run_script([Reply("Done.", usage=None)], hides_reasoning=True)
    assert harness.result.usage == harness.get_events(AttemptStarted)[0].hold


@pytest.mark.parametrize(
    ("price", "usage", "expected_cost"),
    [
        (None, Usage(1000, 100), None),
        (PRICE, Usage(1000, 100, 600, 200), Decimal("0.00303")),
        (Price(0.1, 0.2, request=0.005), Usage(1000, 100, 600, 200), Decimal("0.00512")),
        (PRICE, Usage(1000, 100, cost_usd=Decimal("0.001")), Decimal("0.001")),
    ],
)
async def test_cost_is_taken_from_usage_or_computed_from_price(price, usage, expected_cost):
    script = [Fault("server", "Oops.", 500), Reply("Done.", usage=usage)]
    assert (await run_script(script, price=price)).result.usage.cost_usd == expected_cost


def test_usage_sum_has_cost_only_if_every_model_call_has_cost():
    priced, unpriced = Usage(model_calls=1, cost_usd=Decimal(1)), Usage(model_calls=1)
    sums = [priced + unpriced, unpriced + priced, priced + Usage(tool_calls=1), priced + priced]
    assert [usage.cost_usd for usage in sums] == [None, None, 1, 2]
