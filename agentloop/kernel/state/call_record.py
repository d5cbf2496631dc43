"""What the journal records about one tool call."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

from agentloop.events import CallFinished, CallStarted
from agentloop.messages import Status, ToolCall, ToolResult
from agentloop.util.serialization import dump_canonical_json, parse_arguments
from agentloop.values.approval import Decision, PendingCall
from agentloop.values.receipt import Artifact

UNKNOWN_OUTCOME_ADVICE = "It may or may not have taken effect: check before you repeat it."


class CallPhase(Enum):
    NOT_STARTED = auto()
    AWAITING_DECISION = auto()
    STARTED = auto()
    FINISHED = auto()


@dataclass(slots=True, eq=False, repr=False)
class CallRecord:
    number: int
    """The 1-based index among the node's calls."""
    request: ToolCall
    """As stored in the conversation."""
    arguments: dict[str, Any] | str
    """The raw text, if it is not a JSON object."""
    parse_error: str | None = None
    approval_request: PendingCall | None = None
    decision: Decision | None = None
    started: CallStarted | None = None
    finished: CallFinished | None = None
    result: ToolResult | None = None
    """As the model first receives it."""
    artifacts: tuple[Artifact, ...] = ()
    child_ids: list[str] = field(default_factory=list)

    @classmethod
    def from_tool_call(cls, number: int, raw_call: ToolCall, is_truncated: bool) -> Self:
        """`is_truncated` means that the output token limit ended the reply at this call."""
        request = raw_call if raw_call.name else replace(raw_call, name="unnamed")
        if not is_truncated and not raw_call.arguments.strip():
            request = replace(request, arguments="{}")
        try:
            return cls(number, request, parse_arguments(request.arguments))
        except ValueError as error:
            problem = f"they are not a valid JSON object ({error})"
            if is_truncated:
                problem = "they were cut off by the output limit, so keep them shorter"
            return cls(number, replace(request, arguments="{}"), raw_call.arguments, problem)

    @property
    def phase(self) -> CallPhase:
        if self.finished:
            return CallPhase.FINISHED
        if self.started:
            return CallPhase.STARTED
        if self.approval_request and not self.decision:
            return CallPhase.AWAITING_DECISION
        return CallPhase.NOT_STARTED

    @property
    def identity(self) -> str:
        """Equal for calls of the same tool with the same arguments."""
        return dump_canonical_json([self.request.name, self.arguments])

    @property
    def may_have_written(self) -> bool:
        return self.started is not None and not self.started.read_only

    def add_artifacts(self, artifacts: tuple[Artifact, ...]) -> None:
        """Add those of one execution. They replace an interrupted execution's of the same name."""
        names = {artifact.name for artifact in artifacts}
        self.artifacts = (*(a for a in self.artifacts if a.name not in names), *artifacts)

    def build_result(self, status: Status, text: str) -> ToolResult:
        return ToolResult(self.request.id, self.request.name, text, status)

    def build_interrupted_result(self) -> ToolResult:
        if self.may_have_written:
            text = f"The call was interrupted. {UNKNOWN_OUTCOME_ADVICE}"
            return self.build_result("unknown", text)
        text = "The call was interrupted. It only reads, so call it again."
        return self.build_result("error", text)

    def build_skipped_result(self, reason: str = "the run stopped first") -> ToolResult:
        return self.build_result("skipped", f"The call was never started: {reason}.")

    def build_placeholder_result(self, is_paused: bool = False) -> ToolResult:
        """Return a result for an unfinished call. A resumed run continues the call itself."""
        if is_paused and (self.started is None or self.child_ids):
            text = "The call has not been completed: it waits for an approval."
            return self.build_result("pending", text)
        return self.build_interrupted_result() if self.started else self.build_skipped_result()
