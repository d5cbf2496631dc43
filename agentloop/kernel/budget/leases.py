"""Reservations on shared budgets. Each is settled or released, or else expires and is charged."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import anyio

from agentloop.kernel.budget.accounts import Blocked, BudgetAccount
from agentloop.kernel.component_errors import STORE_BOUNDARY
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.store import Hold
from agentloop.util.clock import Clock
from agentloop.values.budget import Spend

_LEASE_SECONDS = 30.0


class SharedBudgetLeases:
    def __init__(self, journal: NodeJournal, config: RunConfig, clock: Clock) -> None:
        self._journal, self._config, self._clock = journal, config, clock

    async def load_accounts(self) -> list[BudgetAccount]:
        budgets = self._config.shared_budgets
        with STORE_BOUNDARY:
            balances = [await self._journal.store.balance(budget.name) for budget in budgets]
        return [
            BudgetAccount(f"shared:{budget.name}", budget.limits, balance.spent, balance.held)
            for budget, balance in zip(budgets, balances, strict=True)
        ]

    async def acquire_lease(self, amount: Spend) -> str | Blocked | None:
        """Reserve `amount` and return the reservation's id, or `None` without shared budgets."""
        if not (budgets := self._config.shared_budgets):
            return None
        limits = {budget.name: budget.limits for budget in budgets}
        hold = Hold(self._clock.new_id(), self._config.spec.name, amount, limits, _LEASE_SECONDS)
        with STORE_BOUNDARY, self.release_on_error(hold.id):
            is_reserved = await self._journal.store.reserve(hold)
        return hold.id if is_reserved else Blocked()

    def settle_lease(self, hold_id: str | None, spend: Spend) -> None:
        if hold_id is not None:
            self._journal.defer_write(partial(self._journal.store.settle, hold_id, spend))

    @contextmanager
    def release_on_error(self, hold_id: str | None) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.settle_lease(hold_id, {})
            raise

    async def renew_lease_forever(self, hold_id: str) -> None:
        while True:
            await anyio.sleep(_LEASE_SECONDS / 3)
            with STORE_BOUNDARY:
                await self._journal.store.renew(hold_id)
