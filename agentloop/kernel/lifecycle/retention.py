"""Deletion of finished runs from a loop's private store."""

from agentloop.store import Store
from agentloop.termination import TerminationKind
from agentloop.util.forks import FORK_LOCK

_MAX_RESUMED_RUNS = 16


class RunRetention:
    """Keeps paused runs, and the latest runs that decisions resumed, in case one is sent twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._resumed_ids: dict[str, None] = {}  # oldest first

    async def release_run(self, run_id: str, kind: TerminationKind, was_resumed: bool) -> None:
        with FORK_LOCK:  # the event loops of several threads may share this object
            self._resumed_ids.pop(run_id, None)
            if kind == TerminationKind.AWAITING_APPROVAL:
                return
            if was_resumed:
                self._resumed_ids[run_id] = None
                if len(self._resumed_ids) <= _MAX_RESUMED_RUNS:
                    return
                del self._resumed_ids[run_id := next(iter(self._resumed_ids))]
        await self._store.delete(run_id)
