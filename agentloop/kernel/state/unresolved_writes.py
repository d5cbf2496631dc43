"""The writing calls of a run tree that may have taken effect although they did not return."""

from typing import NamedTuple

from agentloop.kernel.state.call_record import CallRecord
from agentloop.messages import Status, ToolCall
from agentloop.util.serialization import compute_digest


class UnresolvedWrite(NamedTuple):
    request: ToolCall
    idempotency_key: str | None
    """`None` if no key makes a repeat safe: the call is from another run, or ran children."""
    is_unknown: bool = True
    """False if it ended in an unexpected exception: a repeat needs its key, but no approval."""


def get_write_id(call: CallRecord) -> str:
    return compute_digest(call.identity)


class UnresolvedWrites:
    def __init__(self) -> None:
        self.by_id: dict[str, UnresolvedWrite] = {}

    def list_writes(self) -> list[tuple[str, UnresolvedWrite]]:
        """Return each write with its id, those with an unknown outcome first."""
        return sorted(self.by_id.items(), key=lambda item: not item[1].is_unknown)

    def add_call(self, call: CallRecord) -> None:
        key = call.started.idempotency_key if call.started and not call.child_ids else None
        self.by_id[get_write_id(call)] = UnresolvedWrite(call.request, key)

    def apply_outcome(self, call: CallRecord, status: Status) -> None:
        started = call.started
        if status == "unknown":
            self.add_call(call)
            return
        repeated_id = started.repeats if started else None
        # A call whose children have ended is resolved; their own writes are tracked separately.
        if self.by_id and (status == "ok" or (call.child_ids and repeated_id is None)):
            for write_id in filter(None, (get_write_id(call), repeated_id)):
                self.by_id.pop(write_id, None)
        if started and not started.read_only and call.finished and call.finished.traceback:
            write = UnresolvedWrite(call.request, started.idempotency_key, is_unknown=False)
            self.by_id.setdefault(repeated_id or get_write_id(call), write)
