"""The events of a run. Entries also form its journal; deltas are not stored."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

lazy from pydantic import Discriminator, TypeAdapter

from agentloop.context import Size
from agentloop.messages import Message, ToolResult
from agentloop.provider import Fault, FinishReason, ModelInfo
from agentloop.termination import LimitDetail, LoopDetail, Termination
from agentloop.values.approval import Decision, PendingCall
from agentloop.values.budget import Amount
from agentloop.values.capability import Capability
from agentloop.values.receipt import Artifact, Permission
from agentloop.values.usage import Price, Usage

FORMAT = 1
"""The version of the journal's format."""

Purpose = Literal["turn", "summary", "sample", "wrap_up"]
AUXILIARY_PURPOSES = ("summary", "sample")
"""The purposes whose request and reply are not part of the conversation."""


@dataclass(slots=True)
class TextDelta:
    """One chunk of the reply's text, as it was received."""

    text: str
    run_id: str = ""
    path: tuple[str, ...] = ()


@dataclass(slots=True)
class ReasoningDelta:
    text: str
    run_id: str = ""
    path: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """A snapshot of `ModelInfo`, so that a stored run can be replayed without its provider."""

    name: str
    issuer: str = ""
    context_window: int | None = None
    max_output_tokens: int | None = None
    price: Price | None = None
    """The rates of the lowest input size tier."""
    reasons: bool = False
    hides_reasoning: bool = False
    max_input_tokens: int | None = None
    edits_context: bool = False

    @classmethod
    def from_info(cls, name: str, info: ModelInfo) -> Self:
        return cls(
            name=name,
            issuer=info.issuer,
            context_window=info.context_window,
            max_output_tokens=info.max_output_tokens,
            price=info.price(0) if info.price else None,
            reasons=info.reasons,
            hides_reasoning=info.hides_reasoning,
            max_input_tokens=info.max_input_tokens,
            edits_context=info.edits_context,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class _Entry:
    """The journal sets these fields."""

    run_id: str = ""
    path: tuple[str, ...] = ()
    """The names of the specs from the root's child down to this node; empty for the root."""
    at: float = 0.0
    """Seconds since the epoch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunStarted(_Entry):
    """A node's first entry: the input that a resume may not change."""

    name: str
    prompt: Message
    nonce: str = ""
    """Unique, also among runs that were given the same id."""
    context: Message | None = None
    history: tuple[Message, ...] = ()
    workflow: Any = None
    output_schema: Any = None
    parent_id: str | None = None
    parent_call_id: str | None = None
    format: int = FORMAT
    type: Literal["run_started"] = "run_started"


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOpened(_Entry):
    """A call of `run_node` acquired the node. The entry holds its effective settings."""

    writer: str
    """Unique, so that two writers never append equal entries."""
    name: str = ""
    parent_call_id: str | None = None
    model: str
    models: tuple[ModelFacts, ...] = ()
    """The node's own model, then its fallbacks."""
    instructions: str
    tools: tuple[str, ...]
    limits: dict[str, Amount]
    clamped: tuple[str, ...] = ()
    """The keys of `limits` that the loop's `ceiling` lowered."""
    capability: Capability | None = None
    startup_seconds: float = 0.0
    """The time from the call of `run_node` to this entry, which counts against `seconds`."""
    type: Literal["run_opened"] = "run_opened"


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptStarted(_Entry):
    """A model call is about to be sent."""

    purpose: Purpose
    model: str
    hold: Usage
    """The reservation: its maximum usage. `output_tokens` is the output token limit."""
    hold_id: str | None = None
    """The id of the reservation on shared budgets, if the run has any."""
    lowered: bool = False
    """A budget lowered the output token limit."""
    estimate: int
    """The central estimate of its input."""
    counted: int | None = None
    """The result of `Provider.count_tokens`, if it was called."""
    room: int
    """The maximum input tokens, above which the run compacts."""
    measured: Size
    """The uncalibrated estimate, which later estimates are compared with."""
    basis: str
    """The request's prefix id: equal for requests that extend one another."""
    server_address: str = ""
    type: Literal["attempt_started"] = "attempt_started"


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptEnded(_Entry):
    """A model call succeeded, failed or was interrupted, and was charged."""

    purpose: Purpose
    model: str
    usage: Usage
    message: Message
    """The reply as received, complete or partial."""
    finish: FinishReason | None = None
    fault: Fault | None = None
    accepted: bool = False
    """The message entered the conversation."""
    reported_input: int | None = None
    """The provider's count of the input, if later estimates can rely on it."""
    sent: bool = True
    """False if the run was interrupted before the request reached the provider."""
    response_id: str = ""
    response_model: str = ""
    """The vendor's id of the response and the model that served it, if it reported them."""
    first_chunk_seconds: float | None = None
    """The time from sending the request to its first content."""
    type: Literal["attempt_ended"] = "attempt_ended"


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptDiscarded(_Entry):
    """The last attempt will be repeated. Discard any text that it streamed."""

    reason: str
    """The fault's kind, `length` or `interrupted`."""
    retry: bool = False
    """It counts as a retry, also toward a retry storm."""
    delay: float = 0.0
    fallback: int | None = None
    """The index of the next model: 0 for the node's own, then its fallbacks from 1."""
    type: Literal["attempt_discarded"] = "attempt_discarded"


@dataclass(frozen=True, slots=True, kw_only=True)
class LimitLearned(_Entry):
    """A provider error revealed a model's actual context window or output token limit."""

    model: str
    key: Literal["context_window", "max_output_tokens"]
    tokens: int
    type: Literal["limit_learned"] = "limit_learned"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampled(_Entry):
    """The billed input of a sample call gave an upper bound for the next request."""

    model: str
    high: int
    """The input tokens to reserve. It is the previous bound if the sample did not lower it."""
    measured: Size
    basis: str
    """Both as in `AttemptStarted`."""
    type: Literal["sampled"] = "sampled"


@dataclass(frozen=True, slots=True, kw_only=True)
class InputDropped(_Entry):
    """The server counted far less input than was sent, so it may have truncated the prompt."""

    model: str
    estimated: int
    reported: int
    type: Literal["input_dropped"] = "input_dropped"


@dataclass(frozen=True, slots=True, kw_only=True)
class Stripped(_Entry):
    """The provider rejected media or opaque state, so it is removed from the conversation."""

    what: Literal["media", "state"]
    type: Literal["stripped"] = "stripped"


@dataclass(frozen=True, slots=True, kw_only=True)
class Corrected(_Entry):
    """The reply was unusable, and the model receives `problem` as a correction."""

    problem: str
    type: Literal["corrected"] = "corrected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Steered(_Entry):
    """The caller added a message. It enters after the current batch."""

    text: str
    type: Literal["steered"] = "steered"


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequested(_Entry):
    """A call waits for a decision."""

    call: PendingCall
    type: Literal["approval_requested"] = "approval_requested"


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalAnswered(_Entry):
    """A person or the policy decided on a call."""

    decision: Decision
    type: Literal["approval_answered"] = "approval_answered"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStarted(_Entry):
    """A tool is about to run. After an interruption, a repeatable call starts again."""

    call_id: str
    tool: str
    arguments: dict[str, Any]
    permission: Permission
    read_only: bool
    repeatable: bool
    idempotency_key: str = ""
    repeats: str | None = None
    """The id of the earlier write with an unknown outcome that this call repeats."""
    type: Literal["call_started"] = "call_started"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFinished(_Entry):
    """A call has its result, whether or not it ran."""

    result: ToolResult
    permission: Permission | None = None
    duration: float = 0.0
    digest: str = ""
    """Of the whole result, before truncation."""
    text_key: str | None = None
    """The store's key for the whole text, if the result was truncated."""
    traceback: str | None = None
    artifacts: tuple[Artifact, ...] = ()
    evidence: tuple[str, ...] | None = None
    type: Literal["call_finished"] = "call_finished"


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetWarning(_Entry):
    """A limit is 80% spent, or only one more call fits. Sent once for each budget and limit."""

    detail: LimitDetail
    type: Literal["budget_warning"] = "budget_warning"


@dataclass(frozen=True, slots=True, kw_only=True)
class Overspent(_Entry):
    """Billed usage exceeded a limit: an estimate was low, or the server ignored `max_tokens`."""

    detail: LimitDetail
    type: Literal["overspent"] = "overspent"


@dataclass(frozen=True, slots=True, kw_only=True)
class LoopWarning(_Entry):
    """A loop detector is about to stop the run."""

    detail: LoopDetail
    type: Literal["loop_warning"] = "loop_warning"


@dataclass(frozen=True, slots=True, kw_only=True)
class Noticed(_Entry):
    """The model receives a notice, which is not part of the conversation."""

    text: str
    causes: tuple[str, ...]
    """Each cause gets one notice."""
    type: Literal["noticed"] = "noticed"


@dataclass(frozen=True, slots=True, kw_only=True)
class Compacted(_Entry):
    """The context window was compacted. The journal keeps every message."""

    trigger: Literal["proactive", "reactive", "budget"]
    before: int
    after: int
    """Estimated input tokens."""
    dropped: int = 0
    """The number of oldest messages in the window that `summary` replaces."""
    summary: str | None = None
    """`None` if messages were dropped with only a marker."""
    keeps_summary: bool = False
    """An earlier summary is kept before that marker."""
    stubbed: int = 0
    """The number of oldest messages in the window whose results are stubbed."""
    clipped: tuple[tuple[str, int], ...] = ()
    """The newest results that were truncated: each call id with its kept length."""
    omitted_media: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The media that was removed from results: each call id with indexes into its media."""
    type: Literal["compacted"] = "compacted"


@dataclass(frozen=True, slots=True, kw_only=True)
class RunStopped(_Entry):
    """The last event of each call of `run_node`."""

    termination: Termination
    usage: Usage
    """Of the node and its descendants."""
    output: str | None = None
    """The accepted answer: its text, or its JSON if the output is typed."""
    artifacts: tuple[Artifact, ...] = ()
    """Emitted by this node's calls that are still unfinished."""
    type: Literal["run_stopped"] = "run_stopped"


Entry = (
    RunStarted
    | RunOpened
    | AttemptStarted
    | AttemptEnded
    | AttemptDiscarded
    | LimitLearned
    | Sampled
    | InputDropped
    | Stripped
    | Corrected
    | Steered
    | ApprovalRequested
    | ApprovalAnswered
    | CallStarted
    | CallFinished
    | BudgetWarning
    | Overspent
    | LoopWarning
    | Noticed
    | Compacted
    | RunStopped
)
Event = Entry | TextDelta | ReasoningDelta

type EventSink = Callable[[Event], Awaitable[object] | object]
"""Receives each event in order. The run waits for an async sink; an exception is only logged.

If a sink has a method `enter_tool_context(run_id, call_id)`, it is called just before each tool,
in the tool's own copy of the context variables, where it can set the current tracing span.
"""


@cache
def _get_type_adapter() -> TypeAdapter[Entry]:
    return TypeAdapter(Annotated[Entry, Discriminator("type")])


def encode_entry(entry: Entry) -> bytes:
    """Serialize `entry` as UTF-8 JSON. Equal entries give equal bytes."""
    return _get_type_adapter().dump_json(entry)


def decode_entry(data: bytes | str) -> Entry:
    """Parse the output of `encode_entry`, or raise `ValueError`."""
    return _get_type_adapter().validate_json(data)
