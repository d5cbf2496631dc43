"""The two outcomes of authorizing a tool call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from agentloop.events import CallFinished
from agentloop.kernel.state.call_record import CallRecord
from agentloop.messages import Status
from agentloop.nodes.spec import Tool
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import compute_digest
from agentloop.values.receipt import Permission


class AuthorizedCall(NamedTuple):
    record: CallRecord
    tool: Tool
    arguments: Mapping[str, Any]
    read_only: bool
    idempotency_key: str
    repeated_write_id: str | None = None
    """The unresolved write that this call repeats, even with differently serialized arguments."""
    may_repeat_effect: bool = False
    permission: Permission = "allowed"

    @property
    def is_repeatable(self) -> bool:
        return self.read_only or self.tool.idempotent


class CallRejectedError(Exception):
    """The call is not executed. `text` is the result that the model receives."""

    def __init__(self, status: Status, text: str) -> None:
        self.status, self.text = status, text

    @classmethod
    def from_denial(cls, reason: str) -> Self:
        reason = sanitize_text(reason).removesuffix(".") or "no reason was given"
        return cls("denied", f"The call was denied and did not run: {reason}.")

    def build_entry(self, call: CallRecord, is_first_start: bool = False) -> CallFinished:
        """A write that an earlier worker started is `unknown`, whatever rejects it now."""
        if call.may_have_written and not is_first_start:
            result = call.build_interrupted_result()
        else:
            result = call.build_result(self.status, self.text)
        permission: Permission | None = "denied" if self.status == "denied" else None
        return CallFinished(
            result=result, permission=permission, digest=compute_digest(result.text)
        )
