"""Invariant 2, at the remote service: a retry does not commit a failed call's write again.

The check uses only what the service received, so it does not depend on the kernel's statuses.
"""

from tests.simulation.checks.effects import is_stale
from tests.simulation.world import Invariant


def commit_write(effect):
    job, world = effect.worker.job, effect.worker.world
    # A call that the model requested before the failure is a separate write, not a retry.
    failures = [
        failure
        for failure, failure_index in job.failed_writes.get(effect.signature, ())
        if failure_index < effect.request_index
    ]
    effect.is_committed = True
    if is_stale(effect.worker) or not any(failure.service_fault for failure in failures):
        return
    if effect.tool.deduplicates:
        is_new_key = all(effect.idempotency_key != f.idempotency_key for f in failures)
        is_repeated = is_new_key and any(failure.is_committed for failure in failures)
        world.coverage.add("service: a retry with deduplication")
        reason = "has a new idempotency key"
    else:
        is_approved = (effect.node.run_id, effect.call_id) in job.approved_calls
        is_repeated = not is_approved and any(failure.is_committed for failure in failures)
        world.coverage.add("service: a retry without deduplication")
        reason = "has no approval"
    if is_repeated:
        message = f"The service committed a write twice: the retry {reason} ({effect})."
        world.add_violation(Invariant.EFFECTS, message)


def record_outcome(effect):
    """A write's failures are tracked until an identical call returns."""
    worker = effect.worker
    if effect.outcome == "ok":
        worker.job.failed_writes.pop(effect.signature, None)
    elif worker.alive and not is_stale(worker):
        failure = effect, len(worker.world.trace)
        worker.job.failed_writes.setdefault(effect.signature, []).append(failure)
