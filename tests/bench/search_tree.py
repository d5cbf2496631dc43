"""Time the file tools on a tree of 10,000 files: `python -m tests.bench.search_tree [FILES]`."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio

from agentloop.tools import file_tools
from agentloop.values.capability import UNLIMITED

SAMPLE_COUNT = 7
CASES = [
    ("search_files", {"pattern": "needle"}),
    ("search_files", {"pattern": r"(?i)def \w+_NEEDLE\("}),
    ("list_files", {"glob": "*_7.py"}),
]


def create_tree(root, file_count):
    """Create files of about 5 KB, 20 per directory, of which 1% match, and 150 ignore rules."""
    rng = random.Random(0)
    words = ["parse", "value", "result", "index", "buffer", "request", "config", "naïve"]
    lines = ["    {} = {}_{}({}, {})\n".format(*rng.choices(words, k=5)) for _ in range(999)]
    for index in range(file_count):
        path = root / f"package_{index // 400}" / f"module_{index // 20}" / f"file_{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        matching_line = "def find_needle():\n" * (index % 100 == 0)
        path.write_text("".join(rng.choices(lines, k=120)) + matching_line, encoding="utf-8")
    (root / ".gitignore").write_text("".join(f"*.x{n}\nout{n}/\n/top{n}\n" for n in range(50)))


async def print_timing(label, operation):
    wall_times, cpu_times = [], []
    for _ in range(SAMPLE_COUNT):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        output = await operation()
        wall_times.append(time.perf_counter() - wall_start)
        cpu_times.append(time.process_time() - cpu_start)
    wall_ms, cpu_ms = (statistics.median(times) * 1000 for times in (wall_times, cpu_times))
    print(f"{wall_ms:6.0f} ms {cpu_ms:6.0f} ms CPU {len(output.splitlines()):5} lines  {label}")


async def main(file_count):
    with tempfile.TemporaryDirectory() as directory:
        create_tree(Path(directory), file_count)
        tools = {tool.name: tool for tool in file_tools(directory)}
        context = SimpleNamespace(capability=UNLIMITED)
        print(f"{file_count:,} files, median of {SAMPLE_COUNT}, warm cache")
        for name, arguments in CASES:
            await print_timing(
                f"{name} {json.dumps(arguments)}", partial(tools[name], context, **arguments)
            )
        if shutil.which("grep"):
            run_grep = partial(subprocess.check_output, ["grep", "-rn", "needle", directory])
            await print_timing(
                "grep -rn needle (its CPU time is excluded)",
                partial(anyio.to_thread.run_sync, run_grep),
            )


if __name__ == "__main__":
    anyio.run(main, int(sys.argv[1]) if sys.argv[1:] else 10_000)
