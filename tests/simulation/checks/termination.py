"""Invariant 5: every run terminates once, with a real cause, and leaks no task or reservation."""

import anyio

from agentloop import RunOpened, RunStopped
from tests.simulation.world import Invariant

_FAULT_BY_STAGE = {
    "store": "store_fails",
    "policy": "policy_raises",
    "validator": "validator_raises",
    "context": "strategy_raises",
}
# A resume cannot enlarge a context window or an output token limit, or reset a loop detector.
_PERMANENT_KINDS = ("context_overflow", "output_truncated", "loop_detected")


def is_store_healthy(worker):
    return worker.alive and worker.injected_faults.isdisjoint(("store_fails", "store_hangs"))


def has_component_failure(worker):
    return worker.had_conflict or not worker.injected_faults.isdisjoint(_FAULT_BY_STAGE.values())


def check_not_stopped(worker, operation):
    """Check that `operation` does not start after a conflict, `stop()` or a scope cancellation.

    Exiting a stream and `task.cancel()` are delivered asynchronously, so they are not checked.
    """
    is_stopped = worker.had_conflict or not worker.injected_faults.isdisjoint(("stop", "cancel"))
    if worker.alive and is_stopped:
        message = f"A {operation} started after the run was stopped."
        worker.world.add_violation(Invariant.TERMINATION, message)


def check_return(worker):
    """Check `worker` at the time that `run_node` returns or raises."""
    world = worker.world
    if worker.active_operation_count:
        message = "A stream, a tool call or a store call outlived its run."
        world.add_violation(Invariant.TERMINATION, message)
    if worker.reservation_ids and is_store_healthy(worker):
        world.add_violation(Invariant.TERMINATION, "A reservation on a shared budget was leaked.")
    if worker.interrupted_at is not None and "store_hangs" not in worker.injected_faults:
        # `executions` checks the end time of each plain tool, which can have a grace period.
        max_end_time = worker.interrupted_at + world.plan.tuning.stop_grace
        end_times = [min(effect.ended_at or 0, max_end_time) for effect in worker.effects]
        delay = worker.last_tick_at - max([worker.interrupted_at, *end_times])
        if delay > world.plan.tuning.save_timeout + 1:
            message = f"The run continued for {delay:.1f} s after it was interrupted."
            world.add_violation(Invariant.TERMINATION, message)


def check_worker(worker, has_second_writer):
    if worker.alive:
        for error in (_find_lifecycle_error(worker), _find_cause_error(worker, has_second_writer)):
            if error:
                worker.world.add_violation(Invariant.TERMINATION, f"{error} ({worker.name}).")


def _find_lifecycle_error(worker):
    running_ids, root_terminations = set(), []
    for event in worker.events:
        if root_terminations:
            return f"The run's termination was followed by {event.type}"
        if isinstance(event, RunOpened):
            if event.run_id in running_ids:
                return "A node was opened twice"
            running_ids.add(event.run_id)
        elif isinstance(event, RunStopped):
            if event.path and event.run_id not in running_ids:
                return "A child terminated twice"
            running_ids.discard(event.run_id)
            root_terminations += [] if event.path else [event.termination]
    if running_ids:
        return f"No RunStopped event was emitted for {sorted(running_ids)}"
    if worker.result is not None and root_terminations != [worker.result.termination]:
        return f"The run returned {worker.result.termination}, but emitted {root_terminations}"
    return None


def _find_cause_error(worker, has_second_writer):
    if worker.result is None:
        return None
    termination = worker.result.termination
    has_cause_by_kind = {
        "cancelled": worker.interrupted_at is not None,
        "superseded": has_second_writer and worker.had_conflict,
        "awaiting_approval": bool(worker.result.pending),
        "failed": termination.kind == "failed"
        and _FAULT_BY_STAGE[termination.detail.stage] in worker.injected_faults,
    }
    if has_cause_by_kind.get(termination.kind, True):
        return None
    return f"The termination {termination} has no cause"


def check_recovery(worker):
    """Check that a run makes progress with no faults, no limits and every approval decided."""
    if worker.result is None:
        return
    world, termination = worker.world, worker.result.termination
    world.coverage.add(f"fault-free: {termination.kind}")
    decided_calls = {(d.call.node_id, d.call.call_id) for d in worker.decisions}
    if any((call.node_id, call.call_id) in decided_calls for call in worker.result.pending):
        message = "The run requested approval for a call that was already decided."
        world.add_violation(Invariant.TERMINATION, message)
    if termination.kind not in ("completed", "awaiting_approval", *_PERMANENT_KINDS):
        message = f"Without faults or limits, the run terminated with {termination}."
        world.add_violation(Invariant.TERMINATION, message)


async def check_no_leaked_tasks(world, initial_task_count):
    await anyio.sleep(0.001)
    if leaked_count := len(anyio.get_running_tasks()) - initial_task_count:
        world.add_violation(Invariant.TERMINATION, f"{leaked_count} tasks were left running.")
