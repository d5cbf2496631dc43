"""The only path to spending: reserve before a model call or a tool call, and settle after it."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import anyio

from agentloop.events import (
    AUXILIARY_PURPOSES,
    AttemptDiscarded,
    AttemptEnded,
    AttemptStarted,
    CallStarted,
    Overspent,
)
from agentloop.kernel.budget import warnings
from agentloop.kernel.budget.accounts import (
    Accounts,
    Blocked,
    InsufficientBudget,
    compute_affordable_output_tokens,
    find_tool_call_limit,
    is_near_limit,
    iter_exceeded_limits,
    iter_low_limits,
)
from agentloop.kernel.budget.headroom import compute_request_headroom
from agentloop.kernel.budget.leases import SharedBudgetLeases
from agentloop.kernel.budget.ledger import BudgetLedger, LedgerNode
from agentloop.kernel.budget.token_count import count_request_tokens
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.runtime.controller import RunController
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.tokens.estimator import sum_sizes
from agentloop.termination import LimitDetail
from agentloop.util.clock import Clock
from agentloop.values.budget import Spend, get_tool_call_spend, get_usage_spend

# Shared budgets are polled, because other run trees send no signal when they settle.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.5


class NodeBudget:
    """One node's access to its own budget, its ancestors' budgets and its shared budgets."""

    def __init__(
        self,
        ledger: BudgetLedger,
        node: LedgerNode,
        journal: NodeJournal,
        controller: RunController,
        clock: Clock,
    ) -> None:
        self.ledger, self.node = ledger, node
        self.leases = SharedBudgetLeases(journal, node.config, clock)
        self._journal, self._controller, self._clock = journal, controller, clock

    async def reserve_model_call(
        self, planned: PlannedRequest
    ) -> PlannedRequest | InsufficientBudget:
        """Record `AttemptStarted`, and return `planned` with the affordable `max_tokens`."""

        async def reserve_by_estimate(
            accounts: Accounts,
        ) -> PlannedRequest | InsufficientBudget | Blocked | None:
            if is_near_limit(accounts, planned):
                return None
            return await self._try_reserve_model_call(planned, accounts)

        outcome = await self._wait_and_reserve(reserve_by_estimate)
        if outcome and not (isinstance(outcome, InsufficientBudget) and outcome.is_estimated):
            return outcome
        counted = await count_request_tokens(self._journal, planned)
        return await self._wait_and_reserve(partial(self._try_reserve_model_call, counted))

    def settle_model_call(self, ended: AttemptEnded) -> None:
        """Record `ended`. This is synchronous, so that no cancellation can lose the charge."""
        started = self.node.state.spend.in_flight
        assert started is not None
        self._journal.record_entries(ended)
        if not self.node.is_limited:
            return
        accounts = [owner.build_account() for owner in self.node.self_and_ancestors]
        _record_overspending(self._journal, accounts)
        self.ledger.notify_release()
        if started.hold_id is not None:
            self.leases.settle_lease(started.hold_id, get_usage_spend(ended.usage))
            self._journal.defer_write(self._check_shared_overspending)

    async def reserve_tool_call(self, intent: CallStarted) -> InsufficientBudget | None:
        """Count the call and record `intent`, unless a limit forbids it."""
        is_counted = self.node.state.tool_calls.calls[intent.call_id].started is not None
        if is_counted or not self.node.is_limited:
            self._journal.record_entries(intent)
            return None
        spend = get_tool_call_spend(intent.tool)

        async def try_reserve(accounts: Accounts) -> InsufficientBudget | Blocked | None:
            if insufficient := find_tool_call_limit(accounts, spend):
                return insufficient
            if isinstance(hold_id := await self.leases.acquire_lease(spend), Blocked):
                return hold_id
            self.leases.settle_lease(hold_id, spend)
            self._journal.record_entries(intent)
            return None

        return await self._wait_and_reserve(try_reserve)

    async def find_insufficient_budget(self, planned: PlannedRequest) -> InsufficientBudget | None:
        """Return the limit that `planned` would not fit, without reserving anything."""
        if not self.node.is_limited:
            return None
        outcome = compute_affordable_output_tokens(await self.load_accounts(), planned, None)
        return outcome if isinstance(outcome, InsufficientBudget) else None

    async def refresh_spend(self, insufficient: InsufficientBudget) -> InsufficientBudget:
        """Return the same limit with the current amounts."""
        accounts, scope = await self.load_accounts(), insufficient.account.scope
        return insufficient._replace(account=next(a for a in accounts if a.scope == scope))

    async def load_accounts(self) -> Accounts:
        shared_accounts = []
        if self.node.config.shared_budgets:
            await self._journal.commit_entries()  # the store needs this tree's settlements first
            shared_accounts = await self.leases.load_accounts()
        return self.ledger.build_accounts(self.node, shared_accounts)

    async def _wait_and_reserve[T](
        self, try_reserve: Callable[[Accounts], Awaitable[T | Blocked]]
    ) -> T:
        """Repeat `try_reserve` until other calls' reservations no longer block it."""
        if not self.node.is_limited:
            outcome = await try_reserve([])
            assert not isinstance(outcome, Blocked)
            return outcome
        poll_interval = _MIN_POLL_SECONDS
        while True:
            async with self.ledger.reservation_lock:
                release_event = self.ledger.get_release_event()
                outcome = await try_reserve(await self.load_accounts())
            if not isinstance(outcome, Blocked):
                return outcome
            await self._journal.commit_entries()
            timeout = None
            if self.node.config.shared_budgets:
                timeout = poll_interval * (0.5 + self._clock.jitter())
            with anyio.move_on_after(timeout):
                await release_event.wait()
            poll_interval = min(2 * poll_interval, _MAX_POLL_SECONDS)

    async def _try_reserve_model_call(
        self, planned: PlannedRequest, accounts: Accounts
    ) -> PlannedRequest | InsufficientBudget | Blocked:
        config, builder = self.node.config, self.node.models.current
        exact_count = planned.size.likely if planned.has_exact_count else None
        headroom = compute_request_headroom(config, builder, planned, accounts)
        if low_limits := self._find_new_low_limits(planned, accounts, headroom):
            notice_size = builder.estimate_addition(warnings.LOW_BUDGET_NOTICE)
            planned = replace(planned, size=sum_sizes([planned.size, notice_size]))
            headroom = compute_request_headroom(config, builder, planned, accounts)
        max_tokens = compute_affordable_output_tokens(accounts, planned, headroom)
        if not isinstance(max_tokens, int):
            return max_tokens
        reservation = planned.model.compute_max_usage(planned.size.high, max_tokens)
        hold_id = await self.leases.acquire_lease(get_usage_spend(reservation))
        if isinstance(hold_id, Blocked):
            return hold_id
        if low_limits:
            with self.leases.release_on_error(hold_id):
                await warnings.record_warnings(self._journal, low_limits)
                planned = replace(builder.plan_turn(), size=planned.size)
        self._discard_unaccepted_attempt(planned)
        self._journal.record_entries(
            AttemptStarted(
                purpose=planned.purpose,
                model=planned.model.name,
                hold=reservation,
                hold_id=hold_id,
                lowered=max_tokens < planned.request.max_tokens,
                estimate=planned.size.likely,
                counted=exact_count,
                room=planned.model.max_input_tokens,
                measured=planned.uncalibrated_size,
                basis=planned.prefix_id,
                server_address=planned.model.info.server_address,
            )
        )
        if max_tokens == planned.request.max_tokens:
            return planned
        return replace(planned, request=replace(planned.request, max_tokens=max_tokens))

    def _find_new_low_limits(
        self, planned: PlannedRequest, accounts: Accounts, headroom: Spend | None
    ) -> list[LimitDetail]:
        if planned.purpose != "turn":
            return []
        state, config = self.node.state, self.node.config
        threshold, time_limits = config.tuning.warn_at, self._controller.get_time_limits()
        details = (
            *(iter_low_limits(accounts, planned, headroom, threshold) if accounts else ()),
            *warnings.iter_low_time_and_turn_limits(state, config, time_limits),
        )
        return warnings.filter_unnoticed_limits(state, details)

    def _discard_unaccepted_attempt(self, planned: PlannedRequest) -> None:
        attempt = self.node.state.turns.unaccepted_attempt
        if attempt and attempt.message.parts and planned.purpose not in AUXILIARY_PURPOSES:
            reason = attempt.fault.kind if attempt.fault else attempt.finish or "interrupted"
            self._journal.record_entries(AttemptDiscarded(reason=reason))

    async def _check_shared_overspending(self) -> None:
        """This write is deferred, so it reports to the nearest node that is still running."""
        accounts = await self.leases.load_accounts()
        running = [node.state for node in self.node.self_and_ancestors if not node.state.stopped]
        for state in running[:1]:
            _record_overspending(NodeJournal(self._journal.tree, state), accounts)


def _record_overspending(journal: NodeJournal, accounts: Accounts) -> None:
    journal.record_entries(*(Overspent(detail=detail) for detail in iter_exceeded_limits(accounts)))
