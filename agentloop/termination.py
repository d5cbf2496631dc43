"""The termination of a run, and its structured details."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from agentloop.provider import ErrorKind
from agentloop.values.budget import Amount


class TerminationKind(StrEnum):
    COMPLETED = "completed"
    AWAITING_APPROVAL = "awaiting_approval"
    BUDGET_EXHAUSTED = "budget_exhausted"
    MAX_TURNS = "max_turns"
    LOOP_DETECTED = "loop_detected"
    RETRY_STORM = "retry_storm"
    CONTEXT_OVERFLOW = "context_overflow"
    OUTPUT_TRUNCATED = "output_truncated"
    INVALID_OUTPUT = "invalid_output"
    REFUSED = "refused"
    PROVIDER_ERROR = "provider_error"
    CANCELLED = "cancelled"
    FAILED = "failed"
    SUPERSEDED = "superseded"


@dataclass(frozen=True, slots=True)
class LimitDetail:
    key: str
    """A field of `Budget`."""
    limit: Amount
    used: Amount
    scope: str
    """`run:<run id>` or `shared:<name>`."""
    pattern: str | None = None
    """The glob, if `key` is `calls_per_tool`."""
    type: Literal["limit"] = field(default="limit", repr=False)


@dataclass(frozen=True, slots=True)
class LoopDetail:
    signal: str
    tool: str
    count: int
    arguments: str
    """The last call's arguments, as JSON with sorted keys."""
    query: str | None = None
    type: Literal["loop"] = field(default="loop", repr=False)


@dataclass(frozen=True, slots=True)
class StormDetail:
    count: int
    window: float
    """Seconds."""
    type: Literal["storm"] = field(default="storm", repr=False)


@dataclass(frozen=True, slots=True)
class OverflowDetail:
    size: int
    window: int
    type: Literal["overflow"] = field(default="overflow", repr=False)


@dataclass(frozen=True, slots=True)
class OutputDetail:
    problem: str
    type: Literal["output"] = field(default="output", repr=False)


@dataclass(frozen=True, slots=True)
class ProviderDetail:
    kind: ErrorKind
    status: int | None
    message: str
    model: str
    type: Literal["provider"] = field(default="provider", repr=False)


@dataclass(frozen=True, slots=True)
class FailureDetail:
    stage: Literal["store", "policy", "context", "validator"]
    cause: str
    type: Literal["failure"] = field(default="failure", repr=False)


Detail = (
    LimitDetail
    | LoopDetail
    | StormDetail
    | OverflowDetail
    | OutputDetail
    | ProviderDetail
    | FailureDetail
)


@dataclass(frozen=True, slots=True)
class Termination:
    kind: TerminationKind
    message: str
    """One human-readable sentence."""
    detail: Detail | None = None
