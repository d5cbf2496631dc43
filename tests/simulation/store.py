"""A worker's store connection: adds latency and failures, and fails after the worker crashes."""

import anyio

from agentloop import (
    ApprovalAnswered,
    AttemptStarted,
    CallStarted,
    RunOpened,
    RunStarted,
    RunStopped,
    Steered,
)
from agentloop.events import decode_entry, encode_entry
from agentloop.store import Conflict, StoreError
from tests.simulation.checks import exchanges
from tests.simulation.world import EPOCH, Invariant

_HANG_SECONDS = 40.0  # longer than a lease, and than the `save_timeout` of an interrupted run


class FaultyStore:
    def __init__(self, worker):
        self._worker, self._world, self._store = worker, worker.world, worker.world.store

    def __getattr__(self, method_name):
        return lambda *args: self._call_store(getattr(self._store, method_name), *args)

    async def load(self, run_id):
        return await self._call_store(self._load_journal, run_id)

    async def append(self, run_id, revision, entries, *, sync=False):
        await self._call_store(self._append_entries, run_id, revision, entries, sync)

    async def reserve(self, reservation):
        return await self._call_store(self._add_reservation, reservation)

    async def settle(self, reservation_id, spend):
        await self._call_store(self._settle_reservation, reservation_id, spend)

    async def _call_store(self, method, *args):
        self._worker.active_operation_count += 1
        try:
            await self._simulate_network()
            response = await method(*args)
            await self._simulate_network()
            return response
        finally:
            self._worker.active_operation_count -= 1

    async def _simulate_network(self):
        """Apply the latency and the faults of one request or one response."""
        worker = self._worker
        await worker.simulate_latency(self._world.plan.store_latency)
        if worker.alive and worker.draw_fault("store_hangs"):
            await anyio.sleep(_HANG_SECONDS)
        if not worker.alive or worker.draw_fault("store_fails"):
            raise StoreError(f"The connection was lost.{worker.draw_secret_suffix()}")

    async def _load_journal(self, run_id):
        self._worker.journal = await self._store.load(run_id)
        return self._worker.journal

    async def _add_reservation(self, reservation):
        if is_accepted := await self._store.reserve(reservation):
            self._worker.reservation_ids.add(reservation.id)
        self._world.coverage.add(f"shared reservation: {'accepted' if is_accepted else 'rejected'}")
        return is_accepted

    async def _settle_reservation(self, reservation_id, spend):
        await self._store.settle(reservation_id, spend)
        self._worker.reservation_ids.discard(reservation_id)

    async def _append_entries(self, run_id, revision, entries, sync):
        if self._world.plan.serializes_entries:
            entries = [self._round_trip_entry(entry) for entry in entries]
        is_new = len(await self._store.load(run_id)) == revision
        try:
            await self._store.append(run_id, revision, entries, sync=sync)
        except Conflict:
            self._worker.had_conflict = True
            raise
        if is_new:
            self._worker.journal = await self._store.load(run_id)
            self._worker.written_entries += entries
            for entry in entries:
                self._record_entry(entry, sync)

    def _round_trip_entry(self, entry):
        decoded_entry = decode_entry(encode_entry(entry))
        if decoded_entry != entry:
            message = f"A JSON round trip changed {entry} to {decoded_entry}"
            self._world.add_violation(Invariant.JOURNAL, message)
        return decoded_entry

    def _record_entry(self, entry, sync):
        """Record a stored entry, so that the checks can compare later effects with it."""
        worker, job = self._worker, self._worker.job
        self._world.add_trace(worker.name, entry)
        if isinstance(entry, RunStarted):
            node = job.root
            if entry.parent_id is not None:
                node = job.nodes[entry.parent_id].children[entry.parent_call_id, entry.prompt.text]
            node.run_id, node.scope = entry.run_id, f"run:{entry.run_id}"
            job.nodes[entry.run_id] = node
        node = job.nodes[entry.run_id]
        exchanges.check_entry(worker, node, entry)
        match entry:
            case RunOpened():
                opened_at = EPOCH + worker.started_at if node is job.root else entry.at
                worker.opened_nodes[node] = opened_at, node.elapsed_seconds
                if node is job.root:
                    job.input_capabilities.append(worker.capability)
                    worker.inherited_capabilities = list(job.input_capabilities)
            case RunStopped() if node in worker.opened_nodes:
                node.elapsed_seconds += entry.at - worker.opened_nodes[node][0]
                job.terminated_workers += [worker] * (node is job.root)
            case AttemptStarted():
                worker.stored_attempts[node] = entry
            case CallStarted():
                worker.stored_intents[node, entry.call_id] = sync
            case Steered():
                job.steering_messages.append(entry.text)
            case ApprovalAnswered(decision=decision) if not decision.approved:
                job.denied_calls.add((entry.run_id, decision.call.call_id))
