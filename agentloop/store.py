"""The store protocol: journals, large results, remembered approvals and shared budgets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from agentloop.events import Entry, RunOpened, RunStarted, RunStopped
from agentloop.values.budget import Amount, Limits, Spend, get_used_amount
from agentloop.values.usage import Usage


class StoreError(Exception):
    """A store operation failed. The message names the cause and holds no password."""


class Conflict(StoreError):
    """Another writer appended to the run first."""


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The summary of one run in a listing."""

    run_id: str
    name: str = ""
    status: str = "running"
    """The kind of its last termination, or `running` (also if its worker crashed)."""
    usage: Usage = field(default_factory=Usage)
    """At its last termination."""
    updated: float = 0.0
    revision: int = 0

    def after(self, entries: Sequence[Entry]) -> RunInfo:
        """Return the summary after `entries` are appended."""
        name, status, usage = self.name, self.status, self.usage
        for entry in entries:
            if entry.run_id != self.run_id:
                continue
            if isinstance(entry, RunStarted):
                name = entry.name
            elif isinstance(entry, RunOpened):
                status = "running"
            elif isinstance(entry, RunStopped):
                status, usage = entry.termination.kind.value, entry.usage
        revision = self.revision + len(entries)
        return RunInfo(self.run_id, name, status, usage, entries[-1].at, revision)


@dataclass(frozen=True, slots=True)
class Balance:
    """The state of a shared budget. A key that is absent is 0."""

    spent: dict[str, Amount] = field(default_factory=dict)
    """Settled spend, plus the full amount of each reservation whose lease has expired."""
    held: dict[str, Amount] = field(default_factory=dict)
    by_agent: dict[str, dict[str, Amount]] = field(default_factory=dict)
    """`spent`, by the name of the spec that spent it."""


@dataclass(frozen=True, slots=True)
class Hold:
    """A reservation on shared budgets for one call."""

    id: str
    agent: str
    amount: Spend
    limits: Mapping[str, Limits]
    """By the name of each budget that it reserves from."""
    lease: float = 30.0
    """Seconds, by the store's clock. Unless it is renewed, it then counts as spent."""

    def fits(self, balances: Mapping[str, Balance]) -> bool:
        return all(
            get_used_amount(balances[name].spent, key)
            + get_used_amount(balances[name].held, key)
            + amount
            <= limit
            for name, limits in self.limits.items()
            for key, limit in limits.items()
            if (amount := get_used_amount(self.amount, key))
        )


class Store(Protocol):
    """Each method is atomic, and each write may be repeated.

    A call can be cancelled at any point. The kernel then does not know whether it took effect,
    and may make the same call again.
    """

    async def load(self, run_id: str) -> Sequence[Entry]:
        """Return a run's journal, including its descendants' entries, or an empty sequence."""

    async def append(
        self, run_id: str, revision: int, entries: Sequence[Entry], *, sync: bool = False
    ) -> None:
        """Add entries to a journal that has exactly `revision` entries, else raise `Conflict`.

        If an equal first entry already exists at `revision`, this is a repeat: do nothing. Once
        it returns, the entries survive the process; with `sync` they also survive power loss.
        """

    async def runs(self, limit: int | None = None) -> Sequence[RunInfo]:
        """Return the runs, most recently updated first."""

    async def delete(self, run_id: str) -> bool:
        """Remove a run's journal and texts, and return whether any existed."""

    async def put_text(self, run_id: str, key: str, text: str) -> None:
        """Store a text with a run's journal, replacing any under that key."""

    async def get_text(
        self, run_id: str, key: str, start: int = 0, length: int | None = None
    ) -> str | None:
        """Return a range of a text's characters, or `None` if there is no such text."""

    async def remember(self, key: str) -> bool:
        """Set a permanent flag, and return whether it was unset."""

    async def remembers(self, key: str) -> bool:
        """Return whether the flag is set."""

    async def balance(self, name: str) -> Balance: ...

    async def reserve(self, hold: Hold) -> bool:
        """Reserve on all budgets of `hold` if `hold.fits`. Return whether it is now reserved."""

    async def renew(self, hold_id: str) -> None:
        """Restart the reservation's lease, if the reservation still exists."""

    async def settle(self, hold_id: str, spend: Spend) -> None:
        """Replace the reservation, even an expired one, by `spend`. Ignore an unknown id."""
