"""Invariants 2, 5 and 6, for each execution of a tool: its end time, result and artifacts."""

from math import inf

from agentloop import CallFinished
from tests.simulation.checks import iter_node_results
from tests.simulation.checks.budget import TIME_TOLERANCE, resolve_limits
from tests.simulation.checks.termination import has_component_failure, is_store_healthy
from tests.simulation.world import Invariant


def check_worker(worker):
    if not worker.alive:
        return
    is_stored = is_store_healthy(worker) and not worker.had_conflict
    statuses = {
        (entry.run_id, entry.result.call_id): entry.result.status
        for entry in (worker.written_entries if is_stored else worker.events)
        if isinstance(entry, CallFinished)
    }
    for effect in worker.effects:
        if effect.tool.kind != "plain":
            continue
        if error := _find_end_time_error(worker, effect):
            worker.world.add_violation(Invariant.TERMINATION, f"A tool {error} ({effect}).")
        status = statuses.get((effect.node.run_id, effect.call_id))
        if effect.outcome != "interrupted" and status != (expected := _get_status(effect)):
            message = f"A call was recorded as {status}; expected {expected} ({effect})."
            worker.world.add_violation(Invariant.EFFECTS, message)
    if worker.result is not None:
        _check_artifacts(worker.world, worker.job, worker.result, [worker])


def _get_status(effect):
    return "error" if effect.outcome == "unknown" and not effect.is_write else effect.outcome


def _find_end_time_error(worker, effect):
    world, tool, stopped_at = worker.world, effect.tool, worker.interrupted_at
    has_grace = not (tool.repeatable or tool.interruptible)
    grace = world.plan.tuning.stop_grace * has_grace
    forced_at = inf if worker.forced_at is None else worker.forced_at
    if stopped_at is not None:
        if effect.ended_at > min(stopped_at + grace, forced_at) + TIME_TOLERANCE:
            return f"ran for {effect.ended_at - stopped_at:.3f} s after a stop"
        if has_grace and effect.ended_at > stopped_at:
            world.coverage.add(f"grace period: {effect.outcome}")
    has_deadline = any(
        "seconds" in resolve_limits(worker.job, node) for node in effect.node.self_and_ancestors
    )
    if effect.outcome != "interrupted" or has_deadline:
        return None
    # A parent's tool or a failure can cancel the call at any time after its start.
    cancelled_at = effect.started_at
    if effect.node.parent is None and not has_component_failure(worker):
        cancelled_at = inf if stopped_at is None else stopped_at
    earliest = min(cancelled_at + grace, forced_at, effect.started_at + tool.timeout)
    if effect.ended_at < earliest - TIME_TOLERANCE:
        return f"was cancelled {earliest - effect.ended_at:.3f} s before its grace period ended"
    return None


def check_stored_artifacts(world, job, stored_result):
    """Check the artifacts of every worker that stored its termination, earlier ones included."""
    _check_artifacts(world, job, stored_result, job.terminated_workers)


def _check_artifacts(world, job, root_result, workers):
    results = dict(iter_node_results(job, root_result))
    for effect in (effect for worker in workers for effect in worker.effects if effect.artifacts):
        artifacts = results[effect.node].artifacts if effect.node in results else ()
        contents = {a.name: a.content for a in artifacts if a.call_id == effect.call_id}
        executions = effect.node.effects[effect.call_id]
        world.coverage.add(f"artifact: {effect.outcome} call")
        for name in effect.artifacts:  # a later execution of the call may replace the content
            candidates = [e.artifacts.get(name) for e in executions[executions.index(effect) :]]
            if name not in contents or contents[name] not in candidates:
                world.add_violation(Invariant.JOURNAL, f"Artifact {name!r} was lost ({effect}).")
