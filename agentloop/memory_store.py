"""The in-memory store."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from time import monotonic_ns

import anyio
from anyio.lowlevel import RunVar

from agentloop.events import Entry
from agentloop.store import Balance, Conflict, Hold, RunInfo, Store
from agentloop.util.forks import FORK_LOCK
from agentloop.values.budget import Spend, add_spend

_clock_offset = RunVar[int | None]("agentloop.memory_store.clock_offset", None)


class MemoryStore(Store):
    """Keeps everything in this process, for any of its threads and event loops."""

    def __init__(self) -> None:
        self._journals: dict[str, list[Entry]] = {}
        self._texts: dict[str, dict[str, str]] = {}
        self._flags: set[str] = set()
        self._balances: defaultdict[str, Balance] = defaultdict(Balance)
        self._reservations: dict[str, tuple[Hold, float | None]] = {}
        """Each reservation with its expiry time, which is `None` once it has expired."""
        self._expiry_times: list[tuple[float, str]] = []  # a heap, including superseded times

    async def load(self, run_id: str) -> Sequence[Entry]:
        with FORK_LOCK:
            return tuple(self._journals.get(run_id, ()))

    async def append(
        self, run_id: str, revision: int, entries: Sequence[Entry], *, sync: bool = False
    ) -> None:
        with FORK_LOCK:
            journal = self._journals.get(run_id, [])
            if len(journal) == revision:
                journal += entries
                self._journals[run_id] = journal
            elif journal[revision : revision + 1] != [entries[0]]:
                raise Conflict(f"Run {run_id!r} is at revision {len(journal)}, not {revision}.")

    async def runs(self, limit: int | None = None) -> Sequence[RunInfo]:
        with FORK_LOCK:
            journals = {run_id: tuple(journal) for run_id, journal in self._journals.items()}
        infos = [RunInfo(run_id).after(journal) for run_id, journal in journals.items()]
        return sorted(infos, key=lambda info: info.updated, reverse=True)[:limit]

    async def delete(self, run_id: str) -> bool:
        with FORK_LOCK:
            journal, texts = self._journals.pop(run_id, None), self._texts.pop(run_id, None)
        return bool(journal or texts)

    async def put_text(self, run_id: str, key: str, text: str) -> None:
        with FORK_LOCK:
            self._texts.setdefault(run_id, {})[key] = text

    async def get_text(
        self, run_id: str, key: str, start: int = 0, length: int | None = None
    ) -> str | None:
        text = self._texts.get(run_id, {}).get(key)
        return text and text[start : None if length is None else start + length]

    async def remember(self, key: str) -> bool:
        with FORK_LOCK:
            is_new = key not in self._flags
            self._flags.add(key)
        return is_new

    async def remembers(self, key: str) -> bool:
        return key in self._flags

    async def balance(self, name: str) -> Balance:
        with FORK_LOCK:
            self._expire_leases()
            balance = self._balances[name]
            spent, held = _omit_zeros(balance.spent), _omit_zeros(balance.held)
            by_agent = {agent: _omit_zeros(spend) for agent, spend in balance.by_agent.items()}
        return Balance(spent, held, _omit_zeros(by_agent))

    async def reserve(self, hold: Hold) -> bool:
        with FORK_LOCK:
            self._expire_leases()
            if hold.id not in self._reservations and hold.fits(self._balances):
                self._start_lease(hold)
            return hold.id in self._reservations

    async def renew(self, hold_id: str) -> None:
        with FORK_LOCK:
            if hold := self._remove_reservation(hold_id):
                self._start_lease(hold)

    async def settle(self, hold_id: str, spend: Spend) -> None:
        with FORK_LOCK:
            if hold := self._remove_reservation(hold_id):
                self._add_charge(hold, spend)

    def _start_lease(self, hold: Hold) -> None:
        expires_at = _get_lease_time() + hold.lease * 1e6
        self._reservations[hold.id] = hold, expires_at
        heappush(self._expiry_times, (expires_at, hold.id))
        for name in hold.limits:
            add_spend(self._balances[name].held, hold.amount)

    def _remove_reservation(self, hold_id: str) -> Hold | None:
        """Remove a reservation, and subtract it from the reserved or, if expired, spent amount."""
        hold, expires_at = self._reservations.pop(hold_id, (None, None))
        if hold is not None and expires_at is None:
            self._add_charge(hold, hold.amount, -1)
        elif hold is not None:
            for name in hold.limits:
                add_spend(self._balances[name].held, hold.amount, -1)
        return hold

    def _add_charge(self, hold: Hold, spend: Spend, sign: int = 1) -> None:
        for name in hold.limits:
            add_spend(self._balances[name].spent, spend, sign)
            add_spend(self._balances[name].by_agent.setdefault(hold.agent, {}), spend, sign)

    def _expire_leases(self) -> None:
        while self._expiry_times and self._expiry_times[0][0] <= _get_lease_time():
            expires_at, hold_id = heappop(self._expiry_times)
            hold, current_expiry = self._reservations.get(hold_id, (None, None))
            if hold is not None and current_expiry == expires_at:
                self._remove_reservation(hold_id)
                self._reservations[hold_id] = hold, None
                self._add_charge(hold, hold.amount)


def _get_lease_time() -> int:
    """Return the event loop's time in microseconds, from an origin that all event loops share.

    Each trio run has a random origin. `monotonic_ns` alone would ignore virtual time.
    """
    loop_time = round(anyio.current_time() * 1e6)
    if (offset := _clock_offset.get()) is None:
        _clock_offset.set(offset := monotonic_ns() // 1000 - loop_time)
    return loop_time + offset


def _omit_zeros[T](amounts: dict[str, T]) -> dict[str, T]:
    return {key: amount for key, amount in amounts.items() if amount}
