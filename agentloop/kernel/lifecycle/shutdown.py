"""The end of a root run: exactly one termination, stored if possible and always published."""

from contextlib import suppress

import anyio

from agentloop.kernel.component_errors import RunAbort
from agentloop.kernel.runtime.controller import RunController
from agentloop.kernel.runtime.journal import NodeJournal


async def save_interrupted_run(
    journal: NodeJournal, controller: RunController, timeout: float
) -> None:
    """Store the remaining entries within `timeout` seconds, shielded from cancellation."""
    cancellation = None
    with anyio.move_on_after(timeout, shield=True) as scope:
        while True:
            try:
                await _save_final_entries(journal, controller)
                break
            except anyio.get_cancelled_exc_class() as error:
                if scope.cancel_called:
                    raise
                cancellation = error  # a shield does not block asyncio's own `Task.cancel`
    if cancellation is not None:
        raise cancellation


def publish_termination(journal: NodeJournal, controller: RunController) -> None:
    """Publish the termination and any other entry that could not be stored."""
    _ensure_termination(journal, controller)
    journal.tree.publish_unsaved_entries()


async def _save_final_entries(journal: NodeJournal, controller: RunController) -> None:
    with suppress(RunAbort):
        if not journal.state.stopped:
            # A deferred write can record entries, and the termination must be the last one.
            await journal.tree.flush_deferred_writes()
        _ensure_termination(journal, controller)
        await journal.tree.save_entries()
    publish_termination(journal, controller)
    await controller.drain_final_events()


def _ensure_termination(journal: NodeJournal, controller: RunController) -> None:
    """Record a termination if there is none. A failure replaces one that it left unsaved."""
    if (stopped := journal.state.stopped) is None or (
        journal.tree.failure
        and stopped.termination != controller.get_interruption_cause()
        and journal.tree.retract_termination()
    ):
        controller.terminate_run(controller.get_interruption_cause())
