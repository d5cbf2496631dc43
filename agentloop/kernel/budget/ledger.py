"""The budget state that the live nodes of one run tree share."""

import anyio

from agentloop.kernel.budget.accounts import BudgetAccount
from agentloop.kernel.budget.headroom import compute_node_headroom
from agentloop.kernel.requests.builder import ModelChain
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.state.node import NodeState
from agentloop.values.budget import Amount, Limits, Spend, add_spend


def list_account_limits(config: RunConfig, parent: LedgerNode | None) -> list[Limits]:
    inherited = [node.config.limits for node in parent.self_and_ancestors] if parent else []
    return [config.limits, *inherited, *(budget.limits for budget in config.shared_budgets)]


class LedgerNode:
    """What the ledger knows about one live node."""

    def __init__(
        self, state: NodeState, config: RunConfig, models: ModelChain, parent: LedgerNode | None
    ) -> None:
        self.state, self.config, self.models, self.parent = state, config, models, parent
        self.ancestors: tuple[LedgerNode, ...] = parent.self_and_ancestors if parent else ()
        self.is_limited: bool = bool(
            config.limits.keys() - {"turns", "seconds"}
            or config.shared_budgets
            or (parent and parent.is_limited)
        )
        """At least one of its accounts limits spending."""
        self.expected_child_count = 0
        """The delegations of the current batch that are running or about to start."""

    @property
    def self_and_ancestors(self) -> tuple[LedgerNode, ...]:
        return (self, *self.ancestors)

    def list_limits(self) -> list[Limits]:
        """Return the limits of every account that the node is charged to."""
        return list_account_limits(self.config, self.parent)

    def expect_children(self, count: int) -> None:
        self.expected_child_count = count

    def build_account(self) -> BudgetAccount:
        spend, config = self.state.spend, self.config
        return BudgetAccount(
            self.state.scope,
            config.limits,
            spend.spent,
            spend.reserved,
            clamped_keys=config.clamped_keys,
        )


class BudgetLedger:
    def __init__(self) -> None:
        self.reservation_lock = anyio.Lock(fast_acquire=True)
        """Held from reading the accounts until the reservation is recorded."""
        self._nodes: list[LedgerNode] = []
        self._release_event: anyio.Event | None = None

    def register_node(self, node: LedgerNode) -> None:
        self._nodes.append(node)

    def unregister_node(self, node: LedgerNode) -> None:
        self._nodes.remove(node)
        self.notify_release()

    def get_release_event(self) -> anyio.Event:
        """Return an event that is set when a node next releases a reservation or its headroom."""
        self._release_event = self._release_event or anyio.Event()
        return self._release_event

    def notify_release(self) -> None:
        if self._release_event is not None:
            self._release_event.set()
            self._release_event = None

    def build_accounts(
        self, node: LedgerNode, shared_accounts: list[BudgetAccount]
    ) -> list[BudgetAccount]:
        """Return all accounts of `node`, with the headroom that the other live nodes need."""
        headrooms = [
            (other, headroom)
            for other in self._nodes
            if other is not node
            and (headroom := compute_node_headroom(other.config, other.models.current))
        ]
        accounts, run_count = [], 1
        for owner in node.self_and_ancestors:
            if owner is not node:
                run_count *= self._count_live_children(owner)
            in_subtree = [pair for pair in headrooms if owner in pair[0].self_and_ancestors]
            accounts.append(_apply_headrooms(owner.build_account(), run_count, in_subtree))
        return accounts + [_apply_headrooms(a, run_count, headrooms) for a in shared_accounts]

    def _count_live_children(self, parent: LedgerNode) -> int:
        running_count = sum(node.parent is parent for node in self._nodes)
        return max(parent.expected_child_count, running_count, 1)


def _apply_headrooms(
    account: BudgetAccount, run_count: int, headrooms: list[tuple[LedgerNode, Spend]]
) -> BudgetAccount:
    reserved: dict[str, Amount] = dict(account.reserved)
    total_headroom: dict[str, Amount] = {}
    for node, headroom in headrooms:
        # Waiting is safe only for a call in flight: any other node may itself be waiting.
        add_spend(reserved if node.state.spend.in_flight else total_headroom, headroom)
    account.reserved, account.headroom = reserved, total_headroom
    account.concurrent_run_count = run_count
    return account
