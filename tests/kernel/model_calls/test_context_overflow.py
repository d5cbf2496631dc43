"""Context overflow faults and the context window inferred from them."""

import pytest

from agentloop import AttemptStarted, LimitLearned, ModelSettings, Tuning, Usage
from agentloop.testing import Fault, Reply, call, fake_tool
from tests.kernel.support import Harness, run_script


def make_overflow_fault(**fields):
    return Fault("context_overflow", "Too long.", 400, **fields)


async def test_overflow_detail_uses_reported_token_counts_or_estimates():
    tuning = Tuning(overflow_retries=0)
    reported_result = (
        await run_script([make_overflow_fault(limit=8000, input_tokens=9000)], tuning=tuning)
    ).result
    assert reported_result.termination.detail.size == 9000
    assert reported_result.termination.detail.window == 8000
    harness = await run_script([make_overflow_fault()], tuning=tuning)
    detail = harness.result.termination.detail
    assert (detail.size, detail.window) == (harness.get_events(AttemptStarted)[0].estimate, 100_000)


@pytest.mark.parametrize(
    ("fault", "max_tokens", "expected_window"),
    [
        (make_overflow_fault(input_tokens=2000), 500, 1000),
        (make_overflow_fault(input_tokens=2100), 500, 1300),
        (make_overflow_fault(input_tokens=2000), 6000, 2000),
        (make_overflow_fault(input_tokens=900_000), 500, 100_000),
        (make_overflow_fault(limit=200_000), 500, 100_000),
    ],
    ids=[
        "last accepted size",
        "half of rejected size",
        "max_tokens dominates",
        "inferred window too high",
        "reported limit too high",
    ],
)
async def test_context_window_is_learned_from_an_overflow_after_1000_accepted_tokens(
    fault, max_tokens, expected_window
):
    script = [Reply(calls=[call("work")], usage=Usage(1000, 5)), fault, "Done."]
    harness = Harness(
        script, tools=[fake_tool("work")], settings=ModelSettings(max_tokens=max_tokens)
    )
    await harness.run()
    assert [event.tokens for event in harness.get_events(LimitLearned)] == [expected_window]


@pytest.mark.parametrize(
    ("input_tokens", "max_tokens", "expected_kind"),
    [(7999, None, "completed"), (8000, None, "context_overflow"), (7999, 1, "context_overflow")],
)
async def test_uncompactable_request_is_retried_only_if_lower_max_tokens_can_avoid_overflow(
    input_tokens, max_tokens, expected_kind
):
    script = [make_overflow_fault(limit=8000, input_tokens=input_tokens), "Done."]
    result = await Harness(script, settings=ModelSettings(max_tokens=max_tokens)).run()
    assert result.termination.kind == expected_kind
