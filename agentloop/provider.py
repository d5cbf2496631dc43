"""The provider protocol: an immutable request, a stream of chunks, and classified faults."""

from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

from agentloop.errors import MisuseError
from agentloop.messages import Message, Opaque
from agentloop.util.validation import check_strings
from agentloop.values.usage import Price, Usage

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSettings:
    """Request parameters. An omitted one takes the vendor's default."""

    max_tokens: int | None = None
    """The output token limit. A budget may lower it; nothing raises it."""
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    reasoning_effort: Effort | None = None
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", check_strings("ModelSettings(stop=)", self.stop))
        if (limit := self.max_tokens) is not None and (type(limit) is not int or limit < 1):
            raise MisuseError(f"max_tokens must be an integer above 0, not {limit!r}.")
        if self.reasoning_effort not in (None, *get_args(Effort)):
            raise MisuseError(f"reasoning_effort must be one of {', '.join(get_args(Effort))}.")


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """The definition of a tool that is sent to the model."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Preamble:
    """The part of a request that does not change from turn to turn.

    The runs of one spec share one object, so an adapter can cache its encoding under a weak key.
    """

    instructions: str = ""
    """If the output is typed, these already describe `output_schema`."""
    tools: tuple[ToolSchema, ...] = ()
    """Sorted by name."""
    output_schema: Mapping[str, Any] | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)


@dataclass(frozen=True, slots=True)
class Request:
    """One model call.

    `messages` is a valid history: no part or message is empty, each call's arguments are a JSON
    object, call ids are unique, results follow their calls, and all opaque state is this
    provider's own and still valid. A `user` message can follow a `user` or a `tool` message.
    """

    preamble: Preamble
    messages: tuple[Message, ...]
    max_tokens: int
    allow_tools: bool = True
    memo: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    """A cache for the adapter, such as for encoded messages. Requests share it only while each
    has the same preamble as the previous one and extends its messages."""
    is_sample: bool = False
    """Only the usage is needed, to bound a larger request. The reply is discarded."""


# Chunks are not frozen: one is created for each stream event, and freezing is slower.
# Chunks of one class and `slot` build one part of the reply. Parts keep their order of arrival.


@dataclass(slots=True)
class TextChunk:
    text: str
    slot: Hashable = 0
    state: Opaque | None = None


@dataclass(slots=True)
class ReasoningChunk:
    text: str
    slot: Hashable = 0
    state: Opaque | None = None


@dataclass(slots=True)
class CallChunk:
    """A fragment of a tool call's arguments. A new `id` with a `name` starts another call.

    The kernel merges fragments, names and calls that a server repeats or restates.
    """

    text: str
    slot: Hashable = 0
    state: Opaque | None = None
    id: str | None = None
    name: str | None = None
    is_snapshot: bool = False
    """`text` is the vendor's statement of the whole arguments, and replaces earlier fragments."""


@dataclass(slots=True)
class UsageChunk:
    """The totals so far; the last applies. `cost_usd` is set only if the vendor reported it."""

    usage: Usage
    is_context_edited: bool = False
    """The server removed input on request, so the count is lower than what was sent."""


@dataclass(slots=True)
class KeepAlive:
    """The server sent a ping. It defers the stall timeout only while the model hides reasoning."""


FinishReason = Literal["stop", "length", "content_filter", "refusal", "pause"]


@dataclass(slots=True)
class Finish:
    """Marks the preceding content as a complete reply. Usage may still follow."""

    reason: FinishReason = "stop"
    response_id: str = field(default="", compare=False)
    response_model: str = field(default="", compare=False)
    """The vendor's id of the response and the model that served it, for tracing."""


Chunk = TextChunk | ReasoningChunk | CallChunk | UsageChunk | KeepAlive | Finish

ErrorKind = Literal[
    # Retried.
    "connection",
    "cut",
    "stall",
    "overloaded",
    "server",
    # Retried after a delay.
    "rate_limit",
    # The provider has changed its next request, such as by omitting a field: retried at once.
    "request_adapted",
    # The kernel adapts the request and repeats it. Inside a stream, `context_overflow`,
    # `state_rejected` and `bad_tool_call` replace `Finish`: usage before them is final.
    "context_overflow",
    "request_too_large",  # in bytes, not tokens
    "cap_too_large",
    "media_rejected",
    "state_rejected",
    "bad_tool_call",
    # Final for this model.
    "auth",
    "quota",
    "not_found",
    "bad_request",
    "bad_response",
    # Final for the run: a safety system blocked it, so no fallback may continue it.
    "refused",
]


@dataclass(frozen=True, slots=True)
class Fault:
    """Why an attempt failed. `message` is stored and shown, so it never contains an API key."""

    kind: ErrorKind
    message: str
    status: int | None = None
    billable: bool = True
    """False if the request cannot have been billed: it got an error status, or was never sent."""
    retry_after: float | None = None
    limit: int | None = None
    """The limit that a `context_overflow` or `cap_too_large` error named."""
    input_tokens: int | None = None
    """The request's size, if an overflow error named it."""
    is_retryable: bool = True
    """False if the server forbade a retry. A fallback can still take over."""


class ProviderError(Exception):
    """Raised by a provider to fail one attempt. The kernel decides what happens next."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault.kind}: {self.fault.message}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """What a provider knows about its model under one preamble. `None` is unknown."""

    issuer: str = ""
    """The `Opaque.issuer` of the state that may be sent back."""
    context_window: int | None = None
    max_input_tokens: int | None = None
    """Set only if the input has a limit of its own, below the context window."""
    max_output_tokens: int | None = None
    price: Callable[[int], Price] | None = None
    """Returns the rates for a request, given its number of input tokens."""
    reasons: bool = False
    hides_reasoning: bool = False
    """It is billed for reasoning that its stream does not show in full."""
    hosted_tools: bool = False
    """The vendor may run tools of its own, whose spend `max_tokens` does not bound."""
    edits_context: bool = False
    """The request lets the server remove input, so a low count is not silent truncation."""
    stall_timeout: float = 300.0
    server_address: str = ""
    """The host name, for tracing."""


class Provider(Protocol):
    """One model. It translates and classifies; it never retries and never sees a node.

    Subclass it to inherit the optional methods.
    """

    name: str
    """`vendor:model`."""

    def stream(self, request: Request) -> AsyncGenerator[Chunk]:
        """Make one attempt. Raise `ProviderError` to fail."""

    async def describe(self, preamble: Preamble) -> ModelInfo:
        """Called as each run opens. Raise `MisuseError` if the model cannot take the preamble.

        After any other exception, it is called again before each attempt.
        """
        return ModelInfo()

    async def count_tokens(self, request: Request) -> int | None:
        """Return the request's exact input tokens, or `None` if the vendor cannot count."""
        return None

    def get_secrets(self) -> Iterable[str]:
        """Return the provider's current credentials, which are redacted from tool results."""
        return ()
