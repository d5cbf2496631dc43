"""Compaction preserves prompt cache hits, on a server that follows Anthropic's rules."""

import httpx
import pytest

from tests.compaction.cache_scenarios import PRICE, run_cache_scenario, run_cost_scenario
from tests.providers.strict_server import StrictServer


@pytest.mark.parametrize(
    ("turns", "calls_per_turn", "result_tokens"),
    [(300, 1, 2_000), (120, 30, 100)],
    ids=["single", "wide"],
)
async def test_at_least_95_percent_of_input_is_read_from_cache(
    turns, calls_per_turn, result_tokens
):
    scenario = await run_cache_scenario(turns, calls_per_turn, result_tokens)
    assert scenario.result.termination.kind == "completed"
    assert (scenario.server.rejections, scenario.server.overflow_count) == ([], 0)
    assert len(scenario.compactions) >= 2
    assert scenario.cache_read_ratio >= 0.95


async def test_previous_request_is_fully_cached_regardless_of_batch_size():
    requests = (
        await run_cache_scenario(turns=6, calls_per_turn=100, result_tokens=20)
    ).reader.turn_requests
    # The first request is below the minimum cacheable size.
    cache_read_tokens = [request.usage.cache_read_tokens for request in requests[2:]]
    assert cache_read_tokens == [request.usage.input_tokens for request in requests[1:-1]]


async def test_lower_max_context_at_least_halves_cost():
    uncompacted_scenario, compacted_scenario = (
        await run_cost_scenario(None),
        await run_cost_scenario(64_000),
    )
    for scenario in (uncompacted_scenario, compacted_scenario):
        assert scenario.result.unwrap() == "Done."
        assert scenario.result.usage.cost_usd == PRICE.compute_cost(scenario.server.billed_usage)
    assert uncompacted_scenario.compactions == []
    assert uncompacted_scenario.cache_read_ratio > 0.98  # the baseline also benefits from the cache
    max_input_tokens = max(
        request.usage.input_tokens for request in compacted_scenario.server.requests
    )
    assert max_input_tokens == pytest.approx(64_000, rel=0.01)  # the limit applies to an estimate
    assert (
        compacted_scenario.result.usage.cost_usd <= uncompacted_scenario.result.usage.cost_usd / 2
    )


def send_request(server, block_count, breakpoints, tokens=100):
    content = [{"type": "text", "text": f"{n:04}" * tokens} for n in range(block_count)]
    for index in breakpoints:
        content[index]["cache_control"] = {"type": "ephemeral"}
    body = {"max_tokens": 10, "messages": [{"role": "user", "content": content}]}
    return server.handle_request(
        httpx.Request("POST", "http://anthropic.test/v1/messages", json=body)
    )


@pytest.mark.parametrize(
    ("tokens", "added_blocks", "breakpoints", "is_cache_hit"),
    [
        (100, 15, [-1], True),
        (100, 25, [-1], False),
        (100, 25, [19, -1], True),
        (100, 15, [], False),
        (10, 15, [-1], False),
    ],
    ids=["near", "past the look-back", "second breakpoint", "no breakpoint", "too small"],
)
def test_mock_cache_follows_anthropic_lookup_rules(tokens, added_blocks, breakpoints, is_cache_hit):
    server = StrictServer("anthropic", lambda _: "Yes.")
    send_request(server, 20, [-1], tokens)
    send_request(server, 20 + added_blocks, breakpoints, tokens)
    first, second = (request.usage for request in server.requests)
    assert second.cache_read_tokens == (first.input_tokens if is_cache_hit else 0)


def test_mock_server_accepts_at_most_four_breakpoints():
    server = StrictServer("anthropic", lambda _: "Yes.")
    assert [send_request(server, 9, range(count)).status_code for count in (4, 5)] == [200, 400]
