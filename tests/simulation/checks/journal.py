"""Invariant 6: the fold of the journal equals the live result.

`run.simulate` checks the other half, that a seed always produces the same journal.
"""

from dataclasses import fields

from agentloop import RunStopped, fold
from tests.simulation.checks.termination import is_store_healthy
from tests.simulation.world import Invariant


def check_worker(worker, spec, previous_result):
    """Check the journal of `worker`. `previous_result` is the fold from before it started."""
    if worker.alive and (error := _find_journal_error(worker, spec, previous_result)):
        worker.world.add_violation(Invariant.JOURNAL, f"{error} ({worker.name}).")


def _find_journal_error(worker, spec, previous_result):
    if previous_result is not None and previous_result.termination.kind == "completed":
        worker.world.coverage.add("check: a completed run was resumed")
        if worker.written_entries:
            return "Entries were appended to a completed run"
    last_event = worker.events[-1] if worker.events else None
    if not isinstance(last_event, RunStopped) or last_event.termination.kind == "superseded":
        return None
    if not _is_storage_required(worker, last_event.termination):
        return None
    if not worker.journal or worker.journal[-1] != last_event:
        return f"The termination {last_event.termination.kind} is not in the journal"
    if worker.written_entries and worker.written_entries != worker.events:
        return "The emitted events differ from the stored entries"
    if worker.result is None:
        return None
    worker.world.coverage.add("check: fold compared")
    folded_result = fold(worker.journal, spec)
    differing_fields = [
        field.name
        for field in fields(folded_result)
        if getattr(folded_result, field.name) != getattr(worker.result, field.name)
    ]
    if differing_fields:
        return f"The fold differs from the live result in {differing_fields}"
    return None


def _is_storage_required(worker, termination):
    """Return whether `termination` must be in the journal.

    Only an interruption or a failure may be returned unsaved, after a store fault or a conflict.
    """
    is_timeout = termination.kind == "budget_exhausted" and termination.detail.key == "seconds"
    may_be_unsaved = is_timeout or termination.kind in ("cancelled", "failed")
    if worker.result is not None and not may_be_unsaved:
        return True
    return is_store_healthy(worker) and not worker.had_conflict
