"""Retries: backoff, rate limits and retry storms."""

import anyio
import pytest

from agentloop import AttemptDiscarded, RetryStorm, Tuning, Usage
from agentloop.testing import Fault, SeededClock, call, fake_tool
from tests.kernel.model_calls.support import SERVER_FAULT
from tests.kernel.support import Harness, run_script


async def collect_retry_delays(faults, jitter=0, **options):
    clock = SeededClock()
    clock.jitter = lambda: jitter
    harness = await run_script([*faults, "Done."], clock=clock, detectors=(), **options)
    return [event.delay for event in harness.get_events(AttemptDiscarded)]


async def test_retries_use_exponential_backoff_with_jitter_and_rejected_attempts_have_no_usage():
    start_time = anyio.current_time()
    harness = await run_script([SERVER_FAULT] * 5)
    delays = [event.delay for event in harness.get_events(AttemptDiscarded)]
    assert all(
        max_delay / 2 < delay < max_delay
        for delay, max_delay in zip(delays, [0.5, 1, 2, 4], strict=True)
    )
    assert anyio.current_time() - start_time == pytest.approx(sum(delays))
    assert (harness.result.usage, harness.result.termination.detail.status) == (Usage(), 500)


@pytest.mark.parametrize("kind", ["auth", "quota", "bad_request", "not_found", "media_rejected"])
async def test_permanent_fault_is_not_retried(kind):
    termination = (await run_script([Fault(kind, "No.", 400, retry_after=1)])).result.termination
    assert (termination.kind, termination.detail.kind) == ("provider_error", kind)
    assert "No." in termination.message


async def test_rate_limit_uses_retry_after_and_is_exempt_from_retry_and_storm_limits():
    start_time = anyio.current_time()
    harness = await run_script(
        [Fault("rate_limit", "Slow down.", 429, retry_after=3)] * 13 + ["Done."]
    )
    assert harness.result.output == "Done."
    assert anyio.current_time() - start_time == pytest.approx(39, abs=2)


@pytest.mark.parametrize("retry_after", [None, 0, 1e-9, 100, 86_400])
async def test_total_rate_limit_delay_is_at_most_five_minutes(retry_after):
    start_time = anyio.current_time()
    harness = Harness(lambda _: Fault("rate_limit", "Slow down.", 429, retry_after=retry_after))
    assert (await harness.run()).termination.detail.kind == "rate_limit"
    assert anyio.current_time() - start_time <= 300
    assert len(harness.requests) < 30


async def test_retries_across_turns_trigger_a_retry_storm():
    script = [
        step
        for index in range(9)
        for step in (SERVER_FAULT, SERVER_FAULT, call("work", {"n": index}))
    ]
    harness = Harness(script, tools=[fake_tool("work")])
    termination = (await harness.run()).termination
    assert termination.kind == "retry_storm"
    assert termination.detail.count == 12
    assert termination.detail.window == 60


@pytest.mark.parametrize(("retry_count", "tool_delay"), [(1, 0), (2, 30)])
async def test_infrequent_retries_do_not_trigger_a_retry_storm(retry_count, tool_delay):
    script = [
        step
        for index in range(20)
        for step in (call("work", {"n": index}), *[SERVER_FAULT] * retry_count)
    ]
    harness = await run_script(
        [*script, "Done."], tools=[fake_tool("work", delay=tool_delay)], detectors=[RetryStorm()]
    )
    assert harness.result.output == "Done."


@pytest.mark.parametrize(
    ("status", "expected_text"), [(401, "(auth, status 401)"), (None, "(auth)")]
)
async def test_termination_message_includes_the_http_status_only_if_present(status, expected_text):
    assert (
        expected_text
        in (await run_script([Fault("auth", "No.", status)])).result.termination.message
    )


@pytest.mark.parametrize(("jitter", "factor"), [(0, 1), (1, 0.5)])
async def test_backoff_doubles_up_to_60_seconds_and_jitter_subtracts_up_to_half(jitter, factor):
    max_delays = [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert await collect_retry_delays([SERVER_FAULT] * 9, jitter, tuning=Tuning(retries=9)) == [
        factor * delay for delay in max_delays
    ]


async def test_backoff_is_60_seconds_when_the_exponent_would_overflow_a_float():
    assert (await collect_retry_delays([SERVER_FAULT] * 1030, tuning=Tuning(retries=1030)))[
        -1
    ] == 60


async def test_server_error_uses_retry_after_up_to_60_seconds():
    faults = [Fault("overloaded", "Busy.", 503, retry_after=seconds) for seconds in (20, 3600)]
    assert await collect_retry_delays(faults) == [20, 60]


@pytest.mark.parametrize(
    ("retry_after", "expected_delays"), [(None, [0.5, 1, 2]), (100, [100, 100, 100])]
)
async def test_rate_limit_uses_backoff_or_retry_after_up_to_five_minutes_in_total(
    retry_after, expected_delays
):
    assert (
        await collect_retry_delays([Fault("rate_limit", "Slow.", 429, retry_after=retry_after)] * 3)
        == expected_delays
    )
