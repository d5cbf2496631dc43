"""The part of a node's state that tracks faults. Each call of `run_node` starts a new one."""

from agentloop.events import AttemptDiscarded, AttemptEnded, AttemptStarted, LimitLearned
from agentloop.termination import LimitDetail


class RecoveryState:
    def __init__(self) -> None:
        self.failed_attempt: AttemptEnded | None = None
        """A turn that ended in a fault or a refusal, until an entry recovers from it."""
        self.model_index = 0
        """0 for the node's own model, then its fallbacks."""
        self.fallback_count = 0
        self.overflow_count = 0
        self.byte_overflow_count = 0
        self.failed_sample_models: set[str] = set()
        """These four cover the time since the last accepted reply."""
        self.needs_compaction = False
        self.learned_limits: dict[tuple[str, str], int] = {}
        """By model name and `LimitLearned.key`."""
        self.attempt_times: list[float] = []
        self.retry_times: list[float] = []
        self.exceeded_limit: LimitDetail | None = None

    def start_attempt(self, entry: AttemptStarted) -> None:
        self.attempt_times.append(entry.at)
        if entry.purpose == "turn":
            self.needs_compaction = False

    def end_attempt(self, entry: AttemptEnded) -> None:
        if entry.accepted:
            self.fallback_count = self.overflow_count = self.byte_overflow_count = 0
            self.failed_sample_models.clear()
        elif entry.purpose == "sample" and entry.fault:
            self.failed_sample_models.add(entry.model)
        elif entry.purpose == "turn":
            if entry.fault or entry.finish in ("refusal", "content_filter"):
                self.failed_attempt = entry
            if entry.fault and entry.fault.kind == "context_overflow":
                self.overflow_count += 1
                self.needs_compaction = True
            elif entry.fault and entry.fault.kind == "request_too_large":
                self.byte_overflow_count += 1

    def discard_attempt(self, entry: AttemptDiscarded) -> None:
        self.failed_attempt = None
        if entry.retry:
            self.retry_times.append(entry.at)
        if entry.fallback is not None:
            self.model_index = entry.fallback
            self.fallback_count += 1

    def learn_limit(self, entry: LimitLearned) -> None:
        self.learned_limits[entry.model, entry.key] = entry.tokens
        self.failed_attempt = None

    def clear_failed_attempt(self) -> None:
        self.failed_attempt = None

    def mark_compacted(self) -> None:
        self.needs_compaction, self.failed_attempt = False, None

    def mark_limit_exceeded(self, detail: LimitDetail) -> None:
        self.exceeded_limit = self.exceeded_limit or detail
