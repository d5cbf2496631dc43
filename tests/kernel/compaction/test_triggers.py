"""When a request is compacted before it is sent, and when it exceeds the context window."""

import pytest

from agentloop import Compacted, ModelSettings
from agentloop.context import Plan, Size
from agentloop.testing import FakeContext
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.compaction.support import (
    SENTENCE,
    build_history,
    measure_request_size,
    run_with_strategy,
)
from tests.kernel.support import run_script


@pytest.mark.parametrize(("excess_tokens", "expected_compactions"), [(0, 0), (1, 1), (500, 1)])
async def test_only_request_over_input_limit_is_compacted_and_only_once(
    excess_tokens, expected_compactions
):
    max_input_tokens = (await measure_request_size(build_history(10))).likely - excess_tokens
    harness = await run_with_strategy(
        FakeContext(plan=Plan(summarise=2)), history=build_history(10), max_context=max_input_tokens
    )
    assert len(harness.get_events(Compacted)) == expected_compactions
    assert harness.result.output == "Done."


@pytest.mark.parametrize(("free_tokens", "expected_compactions"), [(100, 1), (1000, 0)])
async def test_upper_bound_near_context_window_triggers_compaction(
    free_tokens, expected_compactions
):
    strategy = FakeContext()
    strategy.estimate = lambda message, model: Size(100, 1000)
    window = (await measure_request_size(build_history(10), strategy)).high + free_tokens
    harness = await run_with_strategy(strategy, history=build_history(10), context_window=window)
    assert len(harness.get_events(Compacted)) == expected_compactions


@pytest.mark.parametrize("counts_tokens", [True, False])
async def test_overestimate_does_not_terminate_run(counts_tokens):
    harness = await run_script(
        ["Done."],
        context_strategy=FakeContext(9000),
        context_window=8000,
        counts_tokens=counts_tokens,
    )
    assert harness.result.output == "Done."


async def test_max_tokens_is_lowered_to_remaining_context_window():
    options = {"context_window": 8000, "settings": ModelSettings(max_tokens=7900)}
    (request,) = (await run_script(["Done."], prompt=SENTENCE * 100, **options)).requests
    assert 7000 < count_input_tokens(request) + request.max_tokens <= 8000
