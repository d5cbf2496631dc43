"""The writer of a run tree's journal.

Recording an entry applies it to the state immediately. Committing stores all recorded entries and
then publishes them; it precedes every effect and every long wait.
"""

from collections.abc import Awaitable, Callable, Sequence

import anyio
from anyio.lowlevel import current_token

from agentloop.events import CallStarted, Entry
from agentloop.kernel.component_errors import STORE_BOUNDARY, RunAbort
from agentloop.kernel.runtime.event_dispatch import EventDispatcher
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.tree import TreeState
from agentloop.store import Store
from agentloop.termination import Termination
from agentloop.util.clock import Clock

type DeferredWrite = Callable[[], Awaitable[object]]


class TreeJournal:
    def __init__(self, store: Store, root_id: str, clock: Clock, events: EventDispatcher) -> None:
        self.store, self.root_id, self.events = store, root_id, events
        self.redactor = events.redactor
        self.state = TreeState()
        self.failure: Termination | None = None
        """Once it is set, no node of the tree causes another effect."""
        self.get_monotonic_time: Callable[[], float] = current_token().backend_class.current_time
        """`anyio.current_time` without the backend lookup on each call."""
        self._epoch = clock.now() - self.get_monotonic_time()
        self._revision = 0
        self._is_sealed = False  # the store's content is unknown, so nothing may be appended
        self._unsaved: list[Entry] = []
        self._in_flight: Sequence[Entry] = ()
        self._deferred_writes: list[DeferredWrite] = []
        self._write_lock = anyio.Lock(fast_acquire=True)

    def get_timestamp(self) -> float:
        """Return Unix time on the event loop's clock, so a clock change affects no duration."""
        return self._epoch + self.get_monotonic_time()

    async def load_entries(self) -> None:
        """If the store fails, set `failure` and reject all writes."""
        try:
            with STORE_BOUNDARY:
                entries = await self.store.load(self.root_id)
                self.state, self._revision = TreeState(entries), len(entries)
        except RunAbort as abort:
            self.set_failure(abort)
            self._is_sealed = True

    def record_entry(self, run_id: str, path: tuple[str, ...], entry: Entry) -> None:
        # The entry is frozen, but no other code has a reference to it yet.
        object.__setattr__(entry, "run_id", run_id)
        object.__setattr__(entry, "path", path)
        object.__setattr__(entry, "at", self.get_timestamp())
        self.state.apply_entry(entry)
        self._unsaved.append(entry)

    def defer_write(self, write: DeferredWrite) -> None:
        """Schedule an idempotent store operation to precede the next append."""
        self._deferred_writes.append(write)

    def set_failure(self, abort: RunAbort) -> None:
        """Keep the first failure."""
        self.failure = self.failure or abort.build_termination(self.redactor)

    async def commit_entries(self) -> None:
        await self.save_entries()
        if self.events.backlog:
            await self.events.drain_backlog()
        if self.failure is not None:
            raise RunAbort

    async def flush_deferred_writes(self) -> None:
        if self._deferred_writes:
            await self.save_entries()

    async def save_entries(self) -> None:
        if self._is_sealed and self.failure is not None:
            raise RunAbort
        if not (self._unsaved or self._deferred_writes):
            return
        target_revision = self._revision + len(self._unsaved)
        async with self._write_lock:
            try:
                with STORE_BOUNDARY:
                    await self._write_until(target_revision)
            except RunAbort as abort:
                self.set_failure(abort)
                raise

    async def _write_until(self, target_revision: int) -> None:
        while self._deferred_writes or self._revision < target_revision:
            if self._deferred_writes:
                await self._deferred_writes[0]()
                self._deferred_writes.pop(0)
                continue
            # An interrupted append may have been committed, so the identical batch is sent again.
            batch = self._in_flight = self._in_flight or tuple(self._unsaved)
            sync = any(type(e) is CallStarted and not e.read_only for e in batch)
            await self.store.append(self.root_id, self._revision, batch, sync=sync)
            self._revision += len(batch)
            self._in_flight = ()
            del self._unsaved[: len(batch)]
            for entry in batch:
                self.events.publish_entry(entry)

    def retract_termination(self) -> bool:
        """Remove the root's `RunStopped` if it is unsaved, so that another can replace it."""
        if not self._unsaved:
            return False
        last_entry = self._unsaved.pop()
        self.state.nodes[self.root_id].retract_revision()
        self._is_sealed |= last_entry in self._in_flight[-1:]  # it may have been committed
        return True

    def publish_unsaved_entries(self) -> None:
        """Publish the entries that the store did not accept."""
        for entry in self._unsaved:
            self.events.publish_entry(entry)
        self._unsaved.clear()


class NodeJournal:
    """One node's state, and its access to the journal of its tree."""

    def __init__(self, tree: TreeJournal, state: NodeState) -> None:
        self.tree, self.state, self.store = tree, state, tree.store
        self.commit_entries, self.defer_write = tree.commit_entries, tree.defer_write

    @property
    def tree_nonce(self) -> str:
        """Unique for the tree, even among trees whose roots have the same run id."""
        return (self.state.ancestors or (self.state,))[-1].started.nonce

    def record_entries(self, *entries: Entry) -> None:
        for entry in entries:
            self.tree.record_entry(self.state.id, self.state.started.path, entry)
