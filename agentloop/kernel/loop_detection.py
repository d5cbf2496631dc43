"""Detection of infinite loops. Each detector's tracker receives every finished batch once."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.tool_calls import ToolCallState
from agentloop.termination import LoopDetail, Termination, TerminationKind
from agentloop.util.serialization import dump_canonical_json
from agentloop.values import detectors as d

# In scripts without spaces, each character counts as a word.
_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W{_UNSPACED_SCRIPTS}]+")

type Batch = list[CallRecord]


class Streak(NamedTuple):
    length: int
    call: CallRecord
    query: str | None = None


class _StreakTracker(ABC):
    signal: str
    notice: str
    notice_lead = 1
    """The model receives `notice` this many repetitions before the run is stopped."""

    @abstractmethod
    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        """`matching_calls` are the calls of `batch` that the detector applies to."""


class _CycleTracker(_StreakTracker):
    signal = "repeat_cycle"
    notice = "You keep making the same calls and getting the same results."
    notice_lead = 2

    def __init__(self, detector: d.RepeatCycle) -> None:
        self._recent_fingerprints: list[object] = []  # newest first
        self._repeat_counts = [0] * detector.length  # indexed by cycle length minus 1

    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        # Exempt calls are compared too: an exempt poll whose result changes is progress.
        fingerprint = [
            (call.request.name, call.arguments, call.finished and call.finished.digest)
            for call in sorted(batch, key=lambda call: call.request.name)
        ]
        counts = self._repeat_counts
        for index, earlier in enumerate(self._recent_fingerprints):
            counts[index] = counts[index] + 1 if earlier == fingerprint else 0
        self._recent_fingerprints = [fingerprint, *self._recent_fingerprints][: len(counts)]
        cycle_count = max(count // length + 1 for length, count in enumerate(counts, 1))
        return Streak(cycle_count, matching_calls[-1]) if matching_calls else None


class _ErrorTracker(_StreakTracker):
    signal = "error_streak"
    notice = "Your tool calls keep failing."
    notice_lead = 2

    def __init__(self, detector: d.ErrorStreak) -> None:
        self._failed_turn_count = 0

    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        if not matching_calls:
            return None
        has_success = any(call.result and call.result.status == "ok" for call in matching_calls)
        self._failed_turn_count = 0 if has_success else self._failed_turn_count + 1
        return Streak(self._failed_turn_count, matching_calls[-1])


class _RepeatedCallTracker(_StreakTracker):
    signal = "repeated_tool_call"
    notice = "You keep making the same call."

    def __init__(self, detector: d.RepeatedToolCall) -> None:
        self._last_fingerprint: object = None
        self._count = 0

    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        streaks = []
        for call in matching_calls:
            fingerprint = (call.request.name, call.arguments)
            self._count = self._count + 1 if fingerprint == self._last_fingerprint else 1
            self._last_fingerprint = fingerprint
            streaks.append(Streak(self._count, call))
        return _get_longest_streak(streaks)


class _QueryTracker(_StreakTracker):
    signal = "repeated_search_query"
    notice = "You keep searching for nearly the same thing."

    def __init__(self, detector: d.RepeatedSearchQuery) -> None:
        self._detector = detector
        self._first_words: set[str] = set()
        self._count = 0

    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        streaks = []
        for call in matching_calls:
            words = set(_WORD.findall((query := self._get_query(call)).casefold()))
            shared_count = len(words & self._first_words)
            smaller_count = min(len(words), len(self._first_words))
            if smaller_count and shared_count / smaller_count >= self._detector.overlap:
                self._count += 1
            else:
                self._first_words, self._count = words, 1
            streaks.append(Streak(self._count, call, query))
        return _get_longest_streak(streaks)

    def _get_query(self, call: CallRecord) -> str:
        if isinstance(call.arguments, str):
            return call.arguments
        if self._detector.argument in call.arguments:
            return str(call.arguments[self._detector.argument])
        return " ".join(value for value in call.arguments.values() if isinstance(value, str))


class _EvidenceTracker(_StreakTracker):
    signal = "no_new_evidence"
    notice = "Your last calls found nothing new."

    def __init__(self, detector: d.NoNewEvidence) -> None:
        self._evidence_ids: set[str] = set()
        self._count = 0

    def add_batch(self, matching_calls: Batch, batch: Batch) -> Streak | None:
        previous_size, last_call = len(self._evidence_ids), None
        for call in matching_calls:
            if call.finished and call.finished.evidence is not None:
                self._evidence_ids.update(call.finished.evidence)
                last_call = call
        if last_call is None:
            return None
        self._count = 0 if len(self._evidence_ids) > previous_size else self._count + 1
        return Streak(self._count, last_call)


def _get_longest_streak(streaks: list[Streak]) -> Streak | None:
    return max(streaks, key=lambda streak: streak.length, default=None)


_TRACKER_TYPES: dict[type, type] = {
    d.RepeatCycle: _CycleTracker,
    d.ErrorStreak: _ErrorTracker,
    d.RepeatedToolCall: _RepeatedCallTracker,
    d.RepeatedSearchQuery: _QueryTracker,
    d.NoNewEvidence: _EvidenceTracker,
}


class LoopDetection(NamedTuple):
    detail: LoopDetail
    stops_run: bool
    cause: str
    """Identifies the streak, so that it gets one notice."""
    notice: str

    def build_termination(self) -> Termination:
        detail = self.detail
        message = (
            f"The run is in a loop: {detail.signal} reached {detail.count} on {detail.tool!r}."
        )
        return Termination(TerminationKind.LOOP_DETECTED, message, detail)


class LoopDetector:
    """Runs all call detectors of one node. A steering message resets them."""

    def __init__(self, detectors: Sequence[d.Detector]) -> None:
        self._detectors = [x for x in detectors if not isinstance(x, d.RetryStorm)]
        self._first_batch_index = -1

    def detect_loop(self, tool_calls: ToolCallState) -> LoopDetection | None:
        """Return the most severe detection for the latest finished batch."""
        if self._first_batch_index != tool_calls.batch_count_at_steering:
            self._first_batch_index = self._batch_count = tool_calls.batch_count_at_steering
            self._trackers: list[_StreakTracker] = [
                _TRACKER_TYPES[type(detector)](detector) for detector in self._detectors
            ]
            self._noticed_at_batch: dict[int, int] = {}  # by tracker index
            self._detection: LoopDetection | None = None
        for batch in tool_calls.finished_batches[self._batch_count :]:
            self._batch_count += 1
            detections = [self._check_batch(i, batch) for i in range(len(self._trackers))]
            self._detection = max(filter(None, detections), key=lambda x: x.stops_run, default=None)
        return self._detection

    def _check_batch(self, index: int, batch: Batch) -> LoopDetection | None:
        detector, tracker = self._detectors[index], self._trackers[index]
        matching_calls = batch
        if not detector.applies_to_all_tools:
            matching_calls = [call for call in batch if detector.applies_to(call.request.name)]
        streak = tracker.add_batch(matching_calls, batch)
        if streak is None:
            return None
        if streak.length < max(detector.times - tracker.notice_lead, 2):
            self._noticed_at_batch.pop(index, None)
            return None
        call, first_batch = streak.call, self._noticed_at_batch.setdefault(index, self._batch_count)
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = dump_canonical_json(arguments)
        return LoopDetection(
            LoopDetail(tracker.signal, call.request.name, streak.length, arguments, streak.query),
            stops_run=streak.length >= detector.times,
            cause=f"{tracker.signal}:{first_batch}",
            notice=f"<notice>{tracker.notice} Try another way, or give your answer.</notice>",
        )
