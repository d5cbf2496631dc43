"""Policies, pending calls and approval decisions."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A valid tool call that has not run yet, as presented to a policy or a person."""

    run_id: str
    """The run to resume: the root's id, also when a child made the call."""
    node_id: str
    """The run id of the node that made the call."""
    path: tuple[str, ...]
    call_id: str
    tool: str
    arguments: dict[str, Any]
    """The model's arguments as JSON data, after conversion by validation."""
    read_only: bool = False
    reason: str | None = None
    """Why the call needs an approval that it does not have yet."""
    approved: bool = False
    """An earlier approval applies to the call, so a policy need not request another."""

    def approve(self, *, remember: bool = False) -> Decision:
        """With `remember`, also approve this tool and these arguments in the approval scope."""
        return Decision(self, approved=True, remember=remember)

    def deny(self, reason: str | None = None) -> Decision:
        return Decision(self, approved=False, reason=reason or "")


@dataclass(frozen=True, slots=True)
class Decision:
    """The approval or denial of one call with its exact arguments."""

    call: PendingCall
    approved: bool
    remember: bool = False
    reason: str = ""

    @property
    def run_id(self) -> str:
        return self.call.run_id


type Verdict = Literal["allow", "deny", "ask"] | Decision
"""`"allow"` does not approve: a call that needs an approval gets it only from `call.approve()`."""

type Policy = Callable[[PendingCall], Verdict | Awaitable[Verdict]]
