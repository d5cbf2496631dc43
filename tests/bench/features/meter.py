"""Measures a feature's CPU time per unit of work, at its base size and at ten times that size."""

import gc
import time
from collections.abc import Callable
from contextlib import contextmanager
from itertools import product
from statistics import median
from typing import NamedTuple

import anyio

MODES = list(product(("asyncio", "trio"), ("run_node", "stream")))  # (backend, entry point)
ROUND_COUNT = 3
BASE_SAMPLES_PER_ROUND = 3


class Feature(NamedTuple):
    name: str
    unit: str
    size: int
    run_case: Callable
    """`await run_case(meter, size)` performs `size` units of work, and asserts their results."""
    backends: tuple[str, ...] = ("asyncio", "trio")


class Meter:
    """Accumulates the CPU time of all threads of this process inside `measure_cpu` blocks."""

    def __init__(self, entry_point="run_node"):
        self.entry_point = entry_point
        self.cpu_seconds = 0.0

    @contextmanager
    def measure_cpu(self, weight=1):
        start_time = time.process_time()
        yield
        self.cpu_seconds += weight * (time.process_time() - start_time)

    async def run_job(self, loop, job):
        if self.entry_point == "run_node":
            return await loop.run_node(job)
        async with loop.stream(job) as stream:
            async for _ in stream:
                pass
        return stream.result

    async def measure_job(self, loop, job):
        """Run `job` inside `measure_cpu`, and return its result. Raise unless it completed."""
        with self.measure_cpu():
            result = await self.run_job(loop, job)
        result.unwrap()
        return result


def measure_unit_costs(measure_seconds, size):
    """Return the microseconds per unit at `size` and at `10 * size`.

    The samples are interleaved, so that drift affects both sizes equally.
    """
    measure_seconds(size)  # warms up imports and caches
    base_samples, large_samples = [], []
    for _ in range(ROUND_COUNT):
        gc.collect()
        base_samples += [measure_seconds(size) / size for _ in range(BASE_SAMPLES_PER_ROUND)]
        large_samples.append(measure_seconds(10 * size) / (10 * size))
    return [median(base_samples) * 1e6, median(large_samples) * 1e6]


def measure_feature(feature, backend, entry_point):
    def measure_seconds(size):
        anyio.run(feature.run_case, meter := Meter(entry_point), size, backend=backend)
        return meter.cpu_seconds

    return measure_unit_costs(measure_seconds, feature.size)
