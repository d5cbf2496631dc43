"""Runs one seed on an event loop whose clock and task order depend only on that seed."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import anyio
import anyio._backends._asyncio
import trio._core._run

from agentloop.testing import virtual_time
from tests.simulation.caller import run_jobs
from tests.simulation.world import ENVIRONMENT_SECRET, Invariant, Violation, World

_REPLAY_INTERVAL = 10


def simulate(seed, allows_secondary_faults=True):
    """Run `seed` and return its final `World`, which has the `violations` and the `coverage`."""
    world, journals = run_seed(seed, allows_secondary_faults)
    if seed % _REPLAY_INTERVAL == 0:
        world.coverage.add("check: replayed")
        if run_seed(seed, allows_secondary_faults)[1] != journals:
            message = "The same seed produced a different journal."
            world.violations.append(Violation(Invariant.JOURNAL, message))
    return world


def run_seed(seed, allows_secondary_faults):
    """Run `seed` once, and return its `World` and the journal of each job."""
    world = World(seed, allows_secondary_faults)
    backend, options = virtual_time(world.plan.backend)
    with _seed_scheduler(seed), patch.dict(os.environ, SERVICE_TOKEN=ENVIRONMENT_SECRET):
        return world, anyio.run(_run_world, world, backend=backend, backend_options=options)


async def _run_world(world):
    await run_jobs(world)
    return [await world.store.load(job.run_id) for job in world.jobs]


class _OrderedSet(dict):
    def add(self, item):
        self[item] = None

    def remove(self, item):
        del self[item]

    def discard(self, item):
        self.pop(item, None)


@contextmanager
def _seed_scheduler(seed):
    """Make the task order deterministic.

    Trio shuffles its tasks, and anyio cancels asyncio tasks in the order of their memory addresses.
    """
    scope_class = anyio._backends._asyncio.CancelScope
    original_init = scope_class.__init__

    def init_ordered_scope(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        self._tasks, self._child_scopes = _OrderedSet(), _OrderedSet()

    trio._core._run._r.seed(seed)
    with (
        patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        patch.object(scope_class, "__init__", init_ordered_scope),
    ):
        yield
