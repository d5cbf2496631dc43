"""The state of a root node and its descendants, which share one journal."""

from collections.abc import Iterable

from agentloop.events import BudgetWarning, Entry, RunOpened, RunStarted
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.unresolved_writes import UnresolvedWrites
from agentloop.termination import LimitDetail
from agentloop.values.budget import Amount


class TreeState:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.unresolved_writes = UnresolvedWrites()
        self._warned_limits: set[tuple[str, str, Amount]] = set()
        for entry in entries:
            self.apply_entry(entry)

    def has_warned_about(self, detail: LimitDetail) -> bool:
        return (detail.scope, detail.key, detail.limit) in self._warned_limits

    def apply_entry(self, entry: Entry) -> None:
        if type(entry) is RunStarted:
            parent = None if entry.parent_id is None else self.nodes[entry.parent_id]
            self.nodes[entry.run_id] = NodeState(entry, parent, self.unresolved_writes)
        elif type(entry) is RunOpened and not self.nodes[entry.run_id].ancestors:
            for node in self.nodes.values():  # their previous worker crashed or was superseded
                node.interrupt_work()
        elif type(entry) is BudgetWarning:
            self._warned_limits.add((entry.detail.scope, entry.detail.key, entry.detail.limit))
        self.nodes[entry.run_id].apply_entry(entry)
