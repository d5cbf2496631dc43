"""Load tests: many runs in one process, over HTTP. Each returns `{label: value}`, or raises."""

import asyncio
import gc
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager

from agentloop import AgentLoop, NodeInput, NodeSpec, RunStopped
from agentloop.providers import connect
from tests.bench.drivers.agentloop import build_runner
from tests.bench.spec import PROMPT, TEXT_DELTA, Script, Setup
from tests.bench.worker import create_tool, get_peak_rss_mb, measure_loop_lag, run_conversation


@asynccontextmanager
async def open_runner(base_url, transport, script):
    async with AsyncExitStack() as exit_stack:
        tools = [create_tool(0, script.result_bytes)]
        variant = "aiohttp" if transport == "aiohttp" else ""
        runner = await build_runner(Setup(base_url, script.model, tools, variant, exit_stack))
        yield lambda: run_conversation(runner, PROMPT, script)


async def measure_memory_growth(base_url, transport, run_count=10_000):
    async def measure_after_runs(count):
        for _ in range(count):
            await run_job()
        gc.collect()
        return sys.getallocatedblocks(), get_peak_rss_mb()

    async with open_runner(base_url, transport, Script(turn_count=2)) as run_job:
        initial_blocks, initial_peak_mb = await measure_after_runs(run_count // 10)
        final_blocks, final_peak_mb = await measure_after_runs(run_count * 9 // 10)
    block_growth = final_blocks - initial_blocks
    assert block_growth < run_count // 2, f"{block_growth} blocks were leaked"
    run_range = f"from sequential run {run_count // 10:,} to run {run_count:,}"
    return {
        f"Growth of peak memory {run_range}, MB": final_peak_mb - initial_peak_mb,
        f"Growth of Python's allocated blocks {run_range}": block_growth,
    }


async def check_no_request_waits(base_url, transport, run_count=1000):
    """Check that `run_count` requests can be in flight concurrently, on each of three turns.

    The server responds only after it has received all of them.
    """
    script = Script(barrier_size=run_count)
    async with open_runner(base_url, transport, script) as run_job, asyncio.timeout(60):
        results = await asyncio.gather(*(run_job() for _ in range(run_count)))
    return {f"Concurrent requests at the server, of {run_count:,}": len(results)}


async def measure_steady_lag(base_url, transport, run_count=1000):
    """Measure loop lag with starts spread over 2 s. All runs are then active until one finishes."""

    async def run_after_delay(delay):
        await asyncio.sleep(delay)
        await run_job()

    async with open_runner(base_url, transport, Script(turn_count=4, latency_ms=2000)) as run_job:
        runs = (run_after_delay(2 * index / run_count) for index in range(run_count))
        lag_ms = await measure_loop_lag(asyncio.gather(*runs))
    return {f"Loop lag with {run_count:,} runs and 2 s of model latency, p99 ms": lag_ms}


async def measure_slow_reader(base_url, transport, run_count=1000):
    """Stall one reader until all other runs finish, and check that only its own run is blocked."""
    script = Script(turn_count=1, text_chunks=200)
    others_finished, stopped_run_ids = asyncio.Event(), []

    async def read_stream(is_stalled=False):
        async with loop.stream(NodeInput(spec, PROMPT)) as stream:
            if is_stalled:
                await others_finished.wait()
                assert len(stopped_run_ids) == run_count - 1
                assert stream.run_id not in stopped_run_ids
            async for _ in stream:
                pass
        assert stream.result.unwrap() == TEXT_DELTA * script.text_chunks

    async def time_other_streams():
        start_time = time.perf_counter()
        await asyncio.gather(*(read_stream() for _ in range(run_count - 1)))
        return time.perf_counter() - start_time

    def record_stop(event):
        if isinstance(event, RunStopped):
            stopped_run_ids.append(event.run_id)

    provider = connect(f"openai-chat:{script.model}", base_url=base_url, transport=transport)
    loop, spec = AgentLoop(provider, on_event=record_stop), NodeSpec("reader")
    async with provider, asyncio.timeout(60):
        stalled_task = asyncio.create_task(read_stream(is_stalled=True))
        seconds_with_stall = await time_other_streams()
        others_finished.set()
        await stalled_task
    async with provider:
        baseline_seconds = await time_other_streams()
    label = f"Time for {run_count - 1} streams with a stalled reader ÷ without it"
    return {label: seconds_with_stall / baseline_seconds}


LOAD_TESTS = [
    measure_memory_growth,
    check_no_request_waits,
    measure_steady_lag,
    measure_slow_reader,
]
