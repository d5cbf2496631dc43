"""Backoff between attempts, and detection of retry storms."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from agentloop.events import AttemptDiscarded
from agentloop.kernel.state.recovery import RecoveryState
from agentloop.provider import Fault
from agentloop.termination import StormDetail, Termination, TerminationKind
from agentloop.values.detectors import Detector, RetryStorm
from agentloop.values.tuning import Tuning

TRANSIENT_FAULTS = ("connection", "cut", "stall", "overloaded", "server")
_MAX_BACKOFF_SECONDS = 60.0
_MAX_ADAPTATIONS = 8


@dataclass(slots=True, eq=False, repr=False)
class RetryPolicy:
    """The only retry layer. One instance covers one model call with one model."""

    tuning: Tuning
    has_fallback: bool
    _retry_count: int = 0
    _adaptation_count: int = 0
    _rate_limit_count: int = 0
    _rate_limit_seconds: float = 0.0

    def plan_retry(self, fault: Fault, jitter: float) -> AttemptDiscarded | None:
        """Return the entry with the delay before the next attempt, or `None` for no retry."""
        if fault.kind == "request_adapted" and self._adaptation_count < _MAX_ADAPTATIONS:
            self._adaptation_count += 1
            return AttemptDiscarded(reason=fault.kind)
        if not fault.is_retryable:
            return None
        if fault.kind in TRANSIENT_FAULTS and self._retry_count < self.tuning.retries:
            requested_delay = min(fault.retry_after or 0, _MAX_BACKOFF_SECONDS)
            delay = max(self._compute_backoff(self._retry_count, jitter), requested_delay)
            self._retry_count += 1
            return AttemptDiscarded(reason=fault.kind, retry=True, delay=delay)
        if fault.kind == "rate_limit" and not self.has_fallback:
            # Use exponential backoff as the minimum delay, even if retry_after is near 0.
            exponent = self._rate_limit_count - (10 if fault.retry_after else 0)
            delay = max(fault.retry_after or 0, self._compute_backoff(exponent, jitter))
            self._rate_limit_count += 1
            self._rate_limit_seconds += delay
            if self._rate_limit_seconds <= self.tuning.rate_limit_wait:
                return AttemptDiscarded(reason=fault.kind, delay=delay)
        return None

    def _compute_backoff(self, exponent: int, jitter: float) -> float:
        delay = min(self.tuning.backoff * 2.0 ** min(exponent, 32), _MAX_BACKOFF_SECONDS)
        return delay * (1 - jitter / 2)


def detect_retry_storm(
    detectors: Sequence[Detector], recovery: RecoveryState, now: float
) -> Termination | None:
    for detector in detectors:
        if not isinstance(detector, RetryStorm):
            continue
        since = now - detector.seconds
        retry_count = len(recovery.retry_times) - bisect_left(recovery.retry_times, since)
        attempt_count = len(recovery.attempt_times) - bisect_left(recovery.attempt_times, since)
        if retry_count >= detector.times and retry_count > attempt_count / 2:
            message = f"The provider needed {retry_count} retries in {detector.seconds:g} seconds."
            detail = StormDetail(retry_count, detector.seconds)
            return Termination(TerminationKind.RETRY_STORM, message, detail)
    return None
