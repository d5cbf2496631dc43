"""Measure the latency of the CLI: `python -m tests.bench.cli`.

Each result is the median of 7 processes, with their output sent to a pipe. The exit status is 1
if `--help` takes at least 0.3 s or `runs` takes at least 1 s.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio

from agentloop import AgentLoop, NodeInput, NodeSpec
from agentloop.providers import Price
from agentloop.stores import SqliteStore
from agentloop.testing import ScriptedProvider
from tests.cli.sample_runs import record_long_run, run_in_virtual_time

RUN_COUNT = 10_000


async def populate_store(path, long_journal):
    spec = NodeSpec("main")
    async with SqliteStore(path) as store, anyio.create_task_group() as task_group:
        await store.append(long_journal[0].run_id, 0, long_journal)
        loop = AgentLoop(ScriptedProvider(lambda _: "Done.", price=Price(3, 15)), store=store)
        for _ in range(RUN_COUNT - 1):
            task_group.start_soon(loop.run_node, NodeInput(spec, "Work."))


def get_subprocess_cpu_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(label, *arguments):
    """Print the median CPU time and wall time. Return the wall time and the command's output."""
    samples = []
    for _ in range(7):
        cpu_start, wall_start = get_subprocess_cpu_time(), time.perf_counter()
        command = [sys.executable, "-m", "agentloop.cli", *arguments]
        output = subprocess.run(command, check=True, capture_output=True).stdout
        samples.append((get_subprocess_cpu_time() - cpu_start, time.perf_counter() - wall_start))
    cpu_seconds, wall_seconds = map(median, zip(*samples, strict=True))
    print(f"{label:<28}{cpu_seconds:6.2f} s CPU{wall_seconds:7.2f} s", flush=True)
    return wall_seconds, output


def main(directory):
    store_path, report_path = directory / "runs.db", directory / "report.html"
    anyio.run(populate_store, store_path, run_in_virtual_time(record_long_run, 2000))
    help_seconds, _ = time_command("--help", "--help")
    runs_seconds, table = time_command(f"runs, {RUN_COUNT:,} runs", "runs", "--store", store_path)
    assert len(table.splitlines()) == RUN_COUNT + 1
    time_command("show, 2,000 turns", "show", "sample", "--store", store_path)
    time_command(
        "report, 2,000 turns", "report", "sample", "-o", report_path, "--store", store_path
    )
    return help_seconds >= 0.3 or runs_seconds >= 1


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        sys.exit(main(Path(temporary_directory)))
