"""Recovery from a provider's `context_overflow` error."""

import pytest

from agentloop import Compacted, LimitLearned
from agentloop.context import Plan
from agentloop.testing import FakeContext, Fault
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.compaction.support import (
    LOW_OUTPUT_LIMIT,
    SENTENCE,
    build_history,
    build_overflow_fault,
    build_prose_history,
    create_long_run,
    is_summary_request,
    measure_request_size,
    run_with_strategy,
)
from tests.kernel.support import Harness, make_tool_calling_model


def create_window_enforcing_model(window, reports_limit=True, includes_max_tokens=True):
    """Return a model that rejects requests larger than `window`, and a list of their sizes."""
    reply_with_tool_call, rejected_sizes = make_tool_calling_model(), []

    def reply_to(request):
        size = count_input_tokens(request)
        if size + includes_max_tokens * request.max_tokens <= window:
            return reply_with_tool_call(request)
        rejected_sizes.append(size)
        details = {"limit": window, "input_tokens": size} if reports_limit else {}
        return Fault("context_overflow", "Too long.", 400, **details)

    return reply_to, rejected_sizes


@pytest.mark.parametrize("reports_limit", [True, False])
@pytest.mark.parametrize("includes_max_tokens", [True, False])
@pytest.mark.parametrize("declared_window", [None, 12_000, 1_000_000])
async def test_misconfigured_window_overflows_at_most_twice(
    declared_window, includes_max_tokens, reports_limit
):
    model, rejected_sizes = create_window_enforcing_model(8000, reports_limit, includes_max_tokens)
    harness = create_long_run(model, context_window=declared_window)
    result = await harness.run()
    assert (result.termination.kind, len(result.receipts)) == ("max_turns", 150)
    assert 1 <= len(rejected_sizes) == len(harness.get_events(LimitLearned)) <= 2
    assert max(map(count_input_tokens, harness.requests[-60:])) > 2500


async def test_overflow_caused_by_max_tokens_alone_does_not_compact():
    harness = create_long_run(create_window_enforcing_model(8000)[0], turns=2, context_window=None)
    await harness.run()
    assert [request.max_tokens for request in harness.requests] == [16_384, 2000, 2000]
    assert harness.get_events(Compacted) == []


@pytest.mark.parametrize(
    ("faults", "expected_compactions"),
    [
        ([build_overflow_fault(reported_tokens=5600)], 0),
        ([build_overflow_fault(reported_tokens=5601)], 1),
        ([build_overflow_fault(), build_overflow_fault(4000)], 1),
    ],
    ids=["within input limit", "over input limit", "second overflow"],
)
async def test_lower_max_tokens_is_tried_once_before_compacting_request_within_input_limit(
    faults, expected_compactions
):
    harness = await run_with_strategy(FakeContext(), *faults, history=build_history(4))
    assert [entry.trigger for entry in harness.get_events(Compacted)] == [
        "reactive"
    ] * expected_compactions


async def test_consecutive_overflows_lower_target_and_then_terminate():
    overflow = Fault("context_overflow", "Too long.", 400, limit=100_000)
    strategy = FakeContext(plan=Plan(summarise=3))
    harness = Harness(
        lambda request: "" if is_summary_request(request) else overflow,
        history=build_prose_history(),
        context_strategy=strategy,
    )
    assert (await harness.run()).termination.kind == "context_overflow"
    sizes = [
        count_input_tokens(request)
        for request in harness.requests
        if not is_summary_request(request)
    ]
    assert (len(sizes), sizes) == (4, sorted(set(sizes), reverse=True))
    first, second, third = (target for _, target in strategy.planned)
    assert first > 2 * second > 4 * third


async def test_each_consecutive_overflow_halves_input_limit():
    strategy, size = (
        FakeContext(plan=Plan(summarise=1)),
        (await measure_request_size(build_history(40))).likely,
    )
    await run_with_strategy(
        strategy,
        *[build_overflow_fault()] * 3,
        history=build_history(40),
        settings=LOW_OUTPUT_LIMIT,
    )
    expected_targets = [int(0.4 * (size // divisor - (size - 4000))) for divisor in (1, 2, 4)]
    assert [target for _, target in strategy.planned] == expected_targets


async def test_input_limit_is_scaled_by_underestimate_reported_in_overflow():
    strategy, size = FakeContext(), (await measure_request_size(build_history(40))).likely
    await run_with_strategy(
        strategy, build_overflow_fault(reported_tokens=2 * size), history=build_history(40)
    )
    assert [target for _, target in strategy.planned] == [int(0.4 * (5600 / 2 - (size - 4000)))]


@pytest.mark.parametrize(("tokens", "expected_compactions"), [(30, 1), (300, 3)])
async def test_sole_summary_is_compacted_again_only_if_it_can_shrink(tokens, expected_compactions):
    options = {"history": build_history(1), "settings": LOW_OUTPUT_LIMIT}
    harness = await run_with_strategy(FakeContext(tokens), *[build_overflow_fault()] * 4, **options)
    assert harness.result.termination.kind == "context_overflow"
    assert len(harness.get_events(Compacted)) == expected_compactions


@pytest.mark.parametrize(("counts_tokens", "expected_requests"), [(True, 0), (False, 1), (None, 1)])
async def test_prompt_larger_than_window_terminates_with_context_overflow(
    counts_tokens, expected_requests
):
    harness = Harness(
        create_window_enforcing_model(8000)[0],
        prompt=SENTENCE * 900,
        context_window=8000,
        counts_tokens=counts_tokens,
    )
    if counts_tokens is None:
        harness.provider.count_tokens = lambda request: 1 / 0
    termination = (await harness.run()).termination
    assert termination.kind == "context_overflow"
    assert termination.detail.size == 14_404
    assert termination.detail.window == 8000
    assert len(harness.requests) == expected_requests
