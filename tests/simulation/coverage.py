"""Records the cases that a seed exercised, so that no check passes vacuously."""

from agentloop import (
    AttemptDiscarded,
    AttemptStarted,
    CallFinished,
    CallStarted,
    Compacted,
    RunStopped,
)


def record_coverage(worker):
    coverage = worker.world.coverage
    coverage.add(f"backend: {worker.world.plan.backend}")
    coverage.add(f"scenario: {worker.world.plan.scenario}")
    for entry in worker.events if worker.alive else ():
        coverage.add(f"entry: {entry.type}")
        coverage.update(_iter_labels(entry))


def _iter_labels(entry):
    match entry:
        case RunStopped(termination=termination):
            yield f"{'child termination' if entry.path else 'termination'}: {termination.kind}"
            if termination.kind == "budget_exhausted":
                yield f"exhausted: {termination.detail.key}"
                yield f"exhausted scope: {termination.detail.scope.partition(':')[0]}"
            if termination.kind == "failed":
                yield f"failed: {termination.detail.stage}"
        case AttemptStarted():
            yield f"attempt: {entry.purpose}"
            yield f"depth: {len(entry.path)}"
            if entry.lowered:
                yield "attempt: lowered max_tokens"
        case AttemptDiscarded() if entry.fallback is not None:
            yield "attempt: fallback"
        case CallStarted():
            yield f"permission: {entry.permission}"
        case CallFinished():
            yield f"receipt: {entry.result.status}"
        case Compacted():
            yield f"compaction: {entry.trigger}"
            for field_name in ("summary", "dropped", "stubbed", "clipped"):
                if getattr(entry, field_name):
                    yield f"compaction: {field_name}"
