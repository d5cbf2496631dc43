"""The records and artifacts of tool calls."""

from dataclasses import dataclass
from typing import Any, Literal

from agentloop.messages import Status

Permission = Literal["allowed", "approved", "remembered", "denied"]


@dataclass(frozen=True, slots=True)
class Receipt:
    """The record of one call. Every call that a model made has exactly one."""

    call_id: str
    tool: str
    arguments: dict[str, Any] | str
    """The raw text, if it did not parse."""
    status: Status
    result: str
    """The text that the model received."""
    permission: Permission | None = None
    """`None` if the call was never authorized or denied."""
    duration: float = 0.0
    truncated: bool = False
    traceback: str | None = None


@dataclass(frozen=True, slots=True)
class Artifact:
    """Uncommitted output from `ToolContext.emit`. The orchestrator commits it."""

    name: str
    content: Any
    """Plain JSON data."""
    call_id: str
