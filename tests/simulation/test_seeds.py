"""The first 600 seeds and the regression seeds satisfy every invariant."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from agentloop import TerminationKind
from tests.simulation import __main__ as command
from tests.simulation import plan
from tests.simulation.run import simulate
from tests.simulation.world import Invariant, Violation, World

PROJECT_ROOT = Path(__file__).parents[2]

# Each seed found the bug that it maps to, without secondary faults.
REGRESSION_SEEDS = {
    58: "a tool ran after its capability had expired",
    82: "stripping opaque state left a blank part",
    95: "a wrapped unknown outcome was classified as an error",
    112: "a stream that was cancelled while opening never terminated",
    237: "two writers that started at the same time both acquired the run",
    543: "a stream suppressed a native cancellation",
    589: "an interrupted run did not report its overspend",
    766: "a stream suppressed a scope's cancellation",
    1698: "a failing context strategy leaked a reservation",
    4767: "a native cancellation interrupted the final save",
    8570: "a tool's exception propagated during a run failure",
    20985: "a tool's exception propagated during a cancellation",
    21561: "a tool's task group masked a native cancellation",
}
SECONDARY_REGRESSION_SEEDS = {
    10: "a describe that hung blocked the run",
    689: "a failure to load the journal exposed a provider's key",
    1408: "the tags of an incomplete <think> block were not charged",
}

# A check could pass vacuously if no seed covered these cases.
REQUIRED_COVERAGE = {
    *(f"termination: {kind}" for kind in TerminationKind),
    *(f"fault: {fault}" for fault in plan.FAULTS),
    *(f"receipt: {s}" for s in ("ok", "error", "invalid", "denied", "timeout", "skipped")),
    *(f"attempt: {k}" for k in ("summary", "sample", "wrap_up", "fallback", "lowered max_tokens")),
    *(f"compaction: {kind}" for kind in ("proactive", "reactive", "budget", "summary", "stubbed")),
    *(f"budget: near the limit on {key}" for key in plan.SHARED_KEYS),
    *(f"artifact: {outcome} call" for outcome in ("ok", "error", "interrupted")),
    *(f"grace period: {outcome}" for outcome in ("ok", "interrupted")),
    "backend: asyncio",
    "backend: trio",
    "budget: an overspend that must be reported",
    "caller: forced stop",
    "caller: slow reader",
    "caller: raised limits",
    "check: fold compared",
    "check: replayed",
    "child termination: awaiting_approval",
    "depth: 2",
    "effect: an unknown call was repeated",
    "effect: executed again",
    "exhausted scope: shared",
    "exhausted: seconds",
    "permission: remembered",
    "service: a retry with deduplication",
    "service: a retry without deduplication",
    "shared reservation: rejected",
}


def test_first_seeds_satisfy_invariants_and_have_required_coverage():
    coverage = set()
    for seed in range(600):
        world = simulate(seed)
        assert not world.violations, f"seed {seed}: {world.violations[0]}"
        coverage |= world.coverage
    assert not REQUIRED_COVERAGE - coverage


@pytest.mark.parametrize(
    ("seed", "allows_secondary_faults"),
    [
        *(pytest.param(seed, False, id=bug) for seed, bug in REGRESSION_SEEDS.items()),
        *(pytest.param(seed, True, id=bug) for seed, bug in SECONDARY_REGRESSION_SEEDS.items()),
    ],
)
def test_regression_seed_has_no_violations(seed, allows_secondary_faults):
    world = simulate(seed, allows_secondary_faults)
    assert [str(violation) for violation in world.violations] == []


def test_trace_is_independent_of_hash_seed():
    def capture_trace(hash_seed):
        arguments = [sys.executable, "-m", "tests.simulation", "--seeds", "40", "--trace"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(
            arguments, cwd=PROJECT_ROOT, env=environment, capture_output=True, check=True
        ).stdout

    first_trace = capture_trace("1")
    assert b"RunStopped" in first_trace
    assert first_trace == capture_trace("2")


def test_command_exits_with_1_and_prints_failing_seed(monkeypatch, capsys):
    def simulate_violation(seed):
        world = World(seed)
        world.violations += [Violation(Invariant.BUDGET, "Limit exceeded.")] * (seed == 12)
        return world

    monkeypatch.setattr(command, "simulate", simulate_violation)
    assert command.main(["--seeds", "2", "--first", "10"]) == 0
    assert command.main(["--seeds", "3", "--first", "10"]) == 1
    output = capsys.readouterr().out
    assert "seed 12: invariant 1 (budget): Limit exceeded." in output
    assert "make simulate SEEDS=1 FIRST=12" in output
