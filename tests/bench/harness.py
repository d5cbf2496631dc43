"""Starts the server, and measures each driver in new processes."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
CACHE_DIRECTORY = PROJECT_ROOT / ".cache" / "bench"

# The entire environment of a subprocess: no API keys, no proxies, and telemetry disabled.
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYTHONHASHSEED": "0",
    "PYTHONPYCACHEPREFIX": str(CACHE_DIRECTORY / "bytecode"),
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}
TIMEOUT_SECONDS = 300
MAX_CELL_SECONDS = 20
"""Sampling of a cell (one driver on one workload) stops at this total wall time."""
MAX_PEER_SLOWDOWN = 1.3
"""Sampling of a peer stops if its CPU time exceeds this multiple of the fastest peer's."""
MIN_PROFILE_TICKS = 200


@contextmanager
def serve_scripted_model():
    """Yield the base URL of a scripted model server."""
    command = [sys.executable, "-m", "tests.bench.server"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=ENVIRONMENT, cwd=PROJECT_ROOT
    ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


def collect_sample(interpreter, driver, workload, base_url, *options):
    """Run one worker process, and return its metrics or `{"error": message}`."""
    try:
        process = subprocess.run(
            [interpreter, "-m", "tests.bench.worker", driver, workload, base_url, *options],
            env=ENVIRONMENT | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": "unused"},
            cwd=PROJECT_ROOT,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"timed out after {TIMEOUT_SECONDS} s"}
    if process.returncode:
        return {"error": process.stderr[-1500:]}
    return json.loads(process.stdout.splitlines()[-1])


def measure_workload(interpreters, workload, base_url, max_sample_count, peers):
    """Return each driver's medians and samples. Interleaving spreads drift over all drivers."""
    samples_by_driver = {driver: [] for driver in interpreters}
    active_drivers = list(interpreters)
    for _ in range(max_sample_count):
        for driver in active_drivers:
            sample = collect_sample(interpreters[driver], driver, workload, base_url)
            samples_by_driver[driver].append(sample)
            outcome = sample.get("error") or f"{sample['cpu_ms_per_run']:.1f} ms"
            print(f"{workload} {driver}: {outcome}", file=sys.stderr)
        slow_peers = _find_slow_peers(samples_by_driver, peers)
        active_drivers = [
            driver
            for driver in active_drivers
            if _needs_more_samples(samples_by_driver[driver]) and driver not in slow_peers
        ]
    return {
        driver: _compute_medians(samples) | {"samples": samples}
        for driver, samples in samples_by_driver.items()
    }


def _needs_more_samples(samples):
    has_failure = any("error" in sample for sample in samples)
    return not has_failure and sum(sample["wall_s"] for sample in samples) < MAX_CELL_SECONDS


def _find_slow_peers(samples_by_driver, peers):
    cells = {d: _compute_medians(samples) for d, samples in samples_by_driver.items() if d in peers}
    cpu_ms = {peer: cell["cpu_ms_per_run"] for peer, cell in cells.items() if "error" not in cell}
    return [peer for peer in cpu_ms if cpu_ms[peer] > MAX_PEER_SLOWDOWN * min(cpu_ms.values())]


def _compute_medians(samples):
    if "error" in samples[-1]:
        return samples[-1]
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def collect_profile(interpreter, driver, workload, base_url):
    """Return the profiler's tick counts by module, from up to 20 processes."""
    tick_counts = Counter()
    for _ in range(20):
        if tick_counts.total() < MIN_PROFILE_TICKS:
            sample = collect_sample(interpreter, driver, workload, base_url, "profile")
            tick_counts.update(sample["ticks"])
    return tick_counts


def describe_machine():
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpuinfo)
    processor = match[1] if match else platform.machine()
    return (
        f"Python {platform.python_version()} on {platform.system()}, "
        f"{os.cpu_count()} cores of {processor}"
    )
