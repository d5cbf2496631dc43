"""Measure the cost of durability: `python -m tests.bench.stores [--postgres]`.

Each turn has one 1 KB tool result and uses an in-process model, so only the store differs.
CPU time covers all threads of this process, and excludes the PostgreSQL server.
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio

from agentloop import AgentLoop, Budget, NodeInput, NodeSpec, Provider, SharedBudget, Usage, tool
from agentloop.provider import CallChunk, Finish, ModelInfo, TextChunk, UsageChunk
from agentloop.stores import MemoryStore, SqliteStore
from tests.services import find_postgres, serve_postgres
from tests.stores.support import create_schema_dsn, create_store

run_counter = count()


class InProcessModel(Provider):
    """Calls `fetch` on each turn, and answers on the turn whose number is the prompt."""

    name = "bench:stores"

    async def describe(self, preamble):
        return ModelInfo(context_window=10_000_000)

    async def stream(self, request):
        turn = len(request.messages) // 2 + 1
        if turn < int(request.messages[0].text):
            yield CallChunk(f'{{"page": {turn}}}', id=f"call_{turn}", name="fetch")
        else:
            yield TextChunk("Done.")
        yield UsageChunk(Usage(300 * turn, 20))
        yield Finish()


async def fetch(page: int) -> str:
    """Fetch a page."""
    return f"{page:9} " * 100


READER_SPEC = NodeSpec("reader", tools=[tool(fetch, read_only=True)], budget=Budget(turns=None))
WRITER_SPEC = replace(READER_SPEC, tools=[tool(fetch)])
SHARED_BUDGETS = [SharedBudget("team", Budget(tokens=10**15))]


def build_job(turn_count, spec=READER_SPEC, **options):
    return NodeInput(spec, str(turn_count), run_id=f"run-{next(run_counter)}", **options)


async def run_jobs(store, jobs):
    async def run_job(job):
        (await loop.run_node(job)).unwrap()

    loop = AgentLoop(InProcessModel(), store=store)
    async with anyio.create_task_group() as task_group:
        for job in jobs:
            task_group.start_soon(run_job, job)


async def time_operation(operation, sample_count=3):
    """Return the median CPU time and wall time of `operation`, in milliseconds."""
    samples = []
    for _ in range(sample_count):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        await operation()
        samples.append((time.process_time() - cpu_start, time.perf_counter() - wall_start))
    return [1000 * median(column) for column in zip(*samples, strict=True)]


def print_timing(label, cpu_ms, wall_ms):
    print(f"  {label:<58}{cpu_ms:9.2f} ms CPU{wall_ms:10.2f} ms", flush=True)


async def measure_turns(store):
    workloads = {
        "one run, a read-only tool": lambda: [build_job(200)],
        "one run, a writing tool": lambda: [build_job(200, WRITER_SPEC)],
        "one run, a read-only tool, a shared budget": lambda: [
            build_job(200, shared_budgets=SHARED_BUDGETS)
        ],
        "1,000 concurrent runs, a writing tool": lambda: [
            build_job(3, WRITER_SPEC) for _ in range(1000)
        ],
    }
    await run_jobs(store, [build_job(3)])
    for label, build_jobs in workloads.items():
        turn_count = sum(int(job.prompt) for job in build_jobs())
        cpu_ms, wall_ms = await time_operation(
            lambda build_jobs=build_jobs: run_jobs(store, build_jobs())
        )
        print_timing(f"per turn: {label}", cpu_ms / turn_count, wall_ms / turn_count)


async def measure_large_operations(store):
    stopped_job = build_job(10_000, budget=Budget(turns=2000))
    loop = AgentLoop(InProcessModel(), store=store)
    await loop.run_node(stopped_job)
    turn_limits = count(2001)

    async def resume_job():
        turn_limit = next(turn_limits)
        result = await loop.run_node(replace(stopped_job, budget=Budget(turns=turn_limit)))
        assert result.usage.model_calls == turn_limit

    print_timing("resume a 2,000-turn run for one more turn", *await time_operation(resume_job))
    await run_jobs(store, [build_job(1) for _ in range(10_000 - len(await store.runs()))])
    print_timing("list 10,000 runs", *await time_operation(store.runs))
    text = "twenty bytes of text" * 1_000_000
    write_times = await time_operation(lambda: store.put_text("run", "key", text))
    print_timing("store a 20 MB text", *write_times)
    read_times = await time_operation(lambda: store.get_text("run", "key", 10**7, 65_536))
    print_timing("read 64 KB of it", *read_times)


async def measure_file_size(directory):
    for turn_count in (20, 200, 2000):
        async with SqliteStore(path := directory / f"{turn_count}.db") as store:
            result = await AgentLoop(InProcessModel(), store=store).run_node(build_job(turn_count))
        async with SqliteStore(empty_path := directory / "empty.db"):
            pass
        file_size = path.stat().st_size - empty_path.stat().st_size
        transcript_size = sum(len(r.result) + len(str(r.arguments)) for r in result.receipts)
        print(
            f"  {turn_count:5} turns: {file_size / turn_count:6.0f} bytes per turn, "
            f"{file_size / transcript_size:.1f} x"
        )


async def main(store_locations, directory):
    print("MemoryStore")
    await measure_turns(MemoryStore())
    for name, location in store_locations.items():
        print(name)
        async with create_store(location) as store:
            await measure_turns(store)
            await measure_large_operations(store)
    print("SQLite file size, and its ratio to the transcript size")
    await measure_file_size(directory)


if __name__ == "__main__":
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(TemporaryDirectory()))
        store_locations = {"SqliteStore": directory / "runs.db"}
        if "--postgres" in sys.argv:
            postgres = exit_stack.enter_context(serve_postgres(find_postgres()))
            store_locations["PostgresStore"] = create_schema_dsn(postgres)
        anyio.run(main, store_locations, directory)
