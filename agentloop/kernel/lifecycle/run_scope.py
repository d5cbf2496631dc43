"""The context manager around the loop: it starts a run, and guarantees its termination."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from anyio.lowlevel import checkpoint

from agentloop.kernel.component_errors import RunAbort, flatten_exception_group
from agentloop.kernel.lifecycle.retention import RunRetention
from agentloop.kernel.lifecycle.shutdown import publish_termination, save_interrupted_run
from agentloop.kernel.lifecycle.startup import start_run
from agentloop.kernel.node_run import NodeRun, ParentCall, RunNode
from agentloop.kernel.runtime.config import LoopDependencies
from agentloop.kernel.runtime.controller import RunHandle
from agentloop.nodes.input import NodeInput
from agentloop.util.validation import check_type


@asynccontextmanager
async def open_run(
    run_node: RunNode,
    dependencies: LoopDependencies,
    retention: RunRetention,
    input: NodeInput[Any],
    origin: RunHandle | ParentCall | None,
) -> AsyncIterator[NodeRun]:
    check_type("The input", input, NodeInput)
    await checkpoint()
    run = await start_run(run_node, dependencies, input, origin)
    journal, controller, handle = run.journal.tree, run.controller, run.controller.handle
    run.tree.ledger.register_node(run.budget.node)
    is_saved = False
    try:
        if handle.on_open is not None:
            await handle.on_open(run.state.id)
        with handle.cancel_scope:
            yield run
        if run.state.stopped:
            await journal.save_entries()
            await controller.drain_final_events()
            is_saved = True
    except* RunAbort as group:
        journal.set_failure(cast(RunAbort, flatten_exception_group(group)[0]))
        if run.parent:  # pragma: no branch (coverage misreports the exit from `except*`)
            raise
    finally:
        run.tree.ledger.unregister_node(run.budget.node)
        if run.parent is None:
            await _close_root(run, retention, is_saved)
        elif not run.state.stopped:
            controller.terminate_run(controller.get_interruption_cause())


async def _close_root(run: NodeRun, retention: RunRetention, is_saved: bool) -> None:
    try:
        if not is_saved:
            await save_interrupted_run(run.journal, run.controller, run.config.tuning.save_timeout)
    finally:
        publish_termination(run.journal, run.controller)
        run.journal.tree.events.discard_backlog()
        if run.dependencies.is_store_private and not run.input.run_id:
            assert run.state.stopped is not None
            kind = run.state.stopped.termination.kind
            await retention.release_run(run.state.id, kind, bool(run.input.decisions))
