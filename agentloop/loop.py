"""The loop. Main agents, children, streams and resumed runs all go through `run_node`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, assert_never

from agentloop.context import ContextStrategy
from agentloop.errors import MisuseError
from agentloop.events import Entry, EventSink
from agentloop.kernel.compaction.default_strategy import DefaultContext
from agentloop.kernel.compaction.execution import compact_context
from agentloop.kernel.lifecycle.retention import RunRetention
from agentloop.kernel.lifecycle.run_scope import open_run
from agentloop.kernel.next_step import select_next_step
from agentloop.kernel.node_run import NodeRun, ParentCall
from agentloop.kernel.runtime.config import LoopDependencies
from agentloop.kernel.runtime.controller import RunHandle
from agentloop.kernel.state.result import build_node_result
from agentloop.kernel.state.tree import TreeState
from agentloop.kernel.steps import Compact, Generate, Record, RunTools, Stop
from agentloop.kernel.tool_calls.batch import run_tool_batch
from agentloop.kernel.tool_calls.stop_grace import run_with_stop_grace
from agentloop.kernel.turns.generation import generate_turn
from agentloop.kernel.turns.wrap_up import stop_run
from agentloop.memory_store import MemoryStore
from agentloop.nodes.input import NodeInput
from agentloop.nodes.result import NodeResult
from agentloop.nodes.spec import NodeSpec, check_provider
from agentloop.provider import Provider
from agentloop.store import Store
from agentloop.stream import RunStream, open_stream
from agentloop.util.clock import Clock
from agentloop.util.validation import check_items, check_type
from agentloop.values.approval import Policy
from agentloop.values.budget import Budget
from agentloop.values.capability import UNLIMITED, Capability
from agentloop.values.tuning import Tuning


class AgentLoop:
    """The dependencies that all runs share. One loop can execute thousands of concurrent runs.

    Args:
        provider: The model of every node whose spec names none.
        store: Stores the journals. Without it, a run is kept in memory, and only if it is paused
            or has a `run_id`.
        on_event: One or more functions that receive every event of every run.
        policy: Allows, denies or requests approval for each tool call, including a child's.
        defaults: The limits that neither a run nor its spec sets.
        ceiling: Maximum limits, which no run or spec can raise.
        capability: The maximum capability of any run, whatever its caller passes.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        store: Store | None = None,
        on_event: EventSink | Sequence[EventSink] | None = None,
        policy: Policy | None = None,
        defaults: Budget | None = None,
        ceiling: Budget | None = None,
        capability: Capability = UNLIMITED,
        context_strategy: ContextStrategy | None = None,
        tuning: Tuning | None = None,
        clock: Clock | None = None,
    ) -> None:
        check_provider(provider)
        if not (store is None or hasattr(store, "load")):
            raise MisuseError("store must be a Store, such as an open SqliteStore(path).")
        check_type("policy", policy, Callable | None)
        check_type("defaults", defaults, Budget | None)
        check_type("ceiling", ceiling, Budget | None)
        check_type("capability", capability, Capability)
        check_type("tuning", tuning, Tuning | None)
        sinks = [on_event] if callable(on_event) else on_event or ()
        self._dependencies = LoopDependencies(
            provider=provider,
            store=MemoryStore() if store is None else store,
            is_store_private=store is None,
            sinks=check_items("on_event", sinks, Callable, "functions"),
            policy=policy,
            defaults=defaults,
            ceiling=ceiling,
            capability=capability,
            context_strategy=context_strategy or DefaultContext(),
            tuning=tuning or Tuning(),
            clock=clock or Clock(),
        )
        self._retention = RunRetention(self.store)

    @property
    def store(self) -> Store:
        return self._dependencies.store

    async def run_node[T](
        self, input: NodeInput[T], /, *, _origin: RunHandle | ParentCall | None = None
    ) -> NodeResult[T]:
        """Run or resume a node until it terminates. Only misuse and outside cancellation raise."""
        scope = open_run(self.run_node, self._dependencies, self._retention, input, _origin)
        async with scope as run:
            await run_with_stop_grace(run, _run_steps)
        return build_node_result(run.state, input.spec, run.controller.validated_outputs)

    def stream[T](self, input: NodeInput[T], /) -> AbstractAsyncContextManager[RunStream[T]]:
        """Run a node and iterate over its events. Leaving the block stops the run."""
        return open_stream(self.run_node, input)


async def _run_steps(run: NodeRun) -> None:
    while await run.controller.begin_step():
        match step := select_next_step(run.state, run.config, run.models, run.loop_detector):
            case Generate():  # estimate, reserve, stream, accumulate, settle
                await generate_turn(run, step)
            case Compact():  # stub, or summarize through the same reservation path
                await compact_context(run, step)
            case RunTools():  # authorize, batch, execute, record results
                await run_tool_batch(run)
            case Record():  # a correction, a notice or a fallback
                run.journal.record_entries(*step.entries)
            case Stop():
                await stop_run(run, step)
            case _:
                assert_never(step)


def fold(entries: Sequence[Entry], spec: NodeSpec[Any] | None = None) -> NodeResult[Any]:
    """Return the result that a journal from `Store.load` represents, without running anything.

    Without `spec`, typed outputs are plain JSON data. A run that has not terminated is reported as
    `cancelled`, with any model call in flight counted at its reservation.
    """
    if not entries:
        raise MisuseError("The journal is empty; check the run id and the store.")
    return build_node_result(TreeState(entries).nodes[entries[0].run_id], spec, {})
