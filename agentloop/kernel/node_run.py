"""One call of `run_node`. Step handlers receive it, and pass on only the parts that are used."""

from dataclasses import dataclass
from typing import Any, Protocol

from agentloop.kernel.budget.ledger import BudgetLedger
from agentloop.kernel.budget.node_budget import NodeBudget
from agentloop.kernel.loop_detection import LoopDetector
from agentloop.kernel.model_calls.attempts import ModelCaller
from agentloop.kernel.requests.builder import ModelChain
from agentloop.kernel.runtime.config import LoopDependencies, RunConfig
from agentloop.kernel.runtime.controller import RunController, RunHandle
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.node import NodeState
from agentloop.nodes.input import NodeInput
from agentloop.nodes.result import NodeResult


class RunNode(Protocol):
    """The signature of `AgentLoop.run_node`."""

    async def __call__(
        self, input: NodeInput[Any], /, *, _origin: RunHandle | ParentCall | None
    ) -> NodeResult[Any]: ...


@dataclass(slots=True, eq=False, repr=False)
class ParentCall:
    """The tool call that a child runs under."""

    run: NodeRun
    call_id: str
    can_pause: bool
    streams_text: bool
    """Both are false if they are false for any ancestor."""


@dataclass(slots=True, eq=False, repr=False)
class TreeRuntime:
    """What the live runs of one tree share, besides their journal."""

    run_node: RunNode
    ledger: BudgetLedger
    descendant_ids: set[str]
    """Including the children that are about to start."""


@dataclass(slots=True, eq=False, repr=False)
class NodeRun:
    dependencies: LoopDependencies
    tree: TreeRuntime
    parent: ParentCall | None
    input: NodeInput[Any]
    config: RunConfig
    state: NodeState
    journal: NodeJournal
    controller: RunController
    models: ModelChain
    budget: NodeBudget
    model_caller: ModelCaller
    loop_detector: LoopDetector

    @property
    def can_pause(self) -> bool:
        return self.parent is None or self.parent.can_pause
