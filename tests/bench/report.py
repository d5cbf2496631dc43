"""Formats `results`, `{workload: {driver: {metric: value}}}`, as Markdown tables."""

from collections import Counter

from tests.bench.peers import PEERS
from tests.bench.spec import TARGET_SPEEDUPS

CPU_METRIC = "cpu_ms_per_run"
BASELINE_BY_DRIVER = {"agentloop": "floor_httpx:sharded", "agentloop:aiohttp": "floor_aiohttp"}
"""The keys are the drivers that have targets, in the order of a `TARGET_SPEEDUPS` value."""
CONCURRENCY_COLUMNS = {
    CPU_METRIC: "CPU ms per run",
    "wall_s": "Wall seconds",
    "rss_kb_per_run": "KB per run",
    "connects": "Connections opened",
    "lag_p99_ms": "Loop lag, p99 ms",
}
PACKAGES_BY_COMPONENT = {
    "HTTP libraries": ("httpx", "httpcore", "h11", "httpx_aiohttp", "aiohttp", "yarl", "multidict"),
    "asyncio, anyio": ("asyncio", "anyio", "sniffio"),
    "Adapter": ("agentloop.providers",),
    "Kernel": ("agentloop",),
    "pydantic": ("pydantic", "pydantic_core", "annotated_types", "typing_inspection"),
}
COMPONENTS = (*PACKAGES_BY_COMPONENT, "Other")


def iter_tables(results):
    yield format_cpu_table(results)
    if "fanout1000" in results:
        yield format_concurrency_table(results)
    if any(compute_speedups(cells) for cells in results.values()):
        yield format_speedup_table(results)
    if any(find_missed_targets(workload, cells) for workload, cells in results.items()):
        yield format_missed_target_table(results)


def compute_speedups(cells):
    """Return the fastest peer's CPU time divided by that of each non-peer driver.

    Only a peer's default configuration is compared, not its variants.
    """
    cpu_ms = {driver: cell[CPU_METRIC] for driver, cell in cells.items() if CPU_METRIC in cell}
    peer_times = [cpu_ms[driver] for driver in cpu_ms if driver in PEERS]
    return {
        driver: min(peer_times) / cpu_ms[driver]
        for driver in cpu_ms
        if peer_times and driver.split(":")[0] not in PEERS
    }


def find_missed_targets(workload, cells):
    """Return the target speedup of each driver that is below its target on `workload`."""
    speedups = compute_speedups(cells)
    targets = _get_targets(workload)
    return {d: target for d, target in targets.items() if speedups.get(d, target) < target}


def _get_targets(workload):
    return dict(zip(BASELINE_BY_DRIVER, TARGET_SPEEDUPS.get(workload, ()), strict=False))


def format_cpu_table(results):
    columns = {workload: _format_column(cells, CPU_METRIC) for workload, cells in results.items()}
    return _format_driver_table("CPU ms per run", columns)


def format_speedup_table(results):
    columns = {}
    for workload, cells in results.items():
        speedups = compute_speedups(cells)
        column = columns[workload] = {driver: f"{speedups[driver]:.2f}" for driver in speedups}
        for driver, target in _get_targets(workload).items():
            if driver in column:
                is_missed = driver in find_missed_targets(workload, cells)
                column[driver] += f" (**{target}**)" if is_missed else f" ({target})"
        agno_ms = cells.get("agno:aiohttp", {}).get(CPU_METRIC)
        agentloop_ms = cells.get("agentloop:aiohttp", {}).get(CPU_METRIC)
        if agno_ms and agentloop_ms:
            column["agno:aiohttp ÷ agentloop:aiohttp"] = f"{agno_ms / agentloop_ms:.2f}"
    return _format_driver_table("Fastest peer's CPU ÷ this", columns)


def format_concurrency_table(results):
    cells = results["fanout1000"]
    columns = {
        title: _format_column(cells, metric) for metric, title in CONCURRENCY_COLUMNS.items()
    }
    return _format_driver_table("1,000 concurrent runs", columns)


def format_missed_target_table(results):
    rows = []
    for workload, cells in results.items():
        for driver, target in find_missed_targets(workload, cells).items():
            cpu_ms = cells[driver][CPU_METRIC]
            target_ms = cpu_ms * compute_speedups(cells)[driver] / target
            rows.append(
                [
                    f"{workload}, {driver}",
                    format_number(cpu_ms),
                    format_number(target_ms),
                    _format_metric(cells.get(BASELINE_BY_DRIVER[driver], {}), CPU_METRIC),
                    *_format_percentages(cells[driver].get("ticks", {})),
                ]
            )
    return format_table(["Missed", "CPU ms", "Target ms", "Baseline ms", *COMPONENTS], rows)


def _format_percentages(ticks_by_module):
    totals = Counter()
    for module, tick_count in ticks_by_module.items():
        totals[_find_component(module)] += tick_count
    return [f"{totals[name] / totals.total():.0%}" if totals else "" for name in COMPONENTS]


def _find_component(module):
    for component, packages in PACKAGES_BY_COMPONENT.items():
        if any(f"{module}.".startswith(f"{package}.") for package in packages):
            return component
    return "Other"


def format_number(number):
    return (
        f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 10 else f"{number:.2f}"
    )


def _format_column(cells, metric):
    return {driver: _format_metric(cell, metric) for driver, cell in cells.items()}


def _format_metric(cell, metric):
    return "failed" if "error" in cell else format_number(cell[metric]) if metric in cell else ""


def _format_driver_table(title, columns):
    drivers = dict.fromkeys(driver for column in columns.values() for driver in column)
    rows = [[d, *(column.get(d, "") for column in columns.values())] for d in drivers]
    return format_table([title, *columns], rows)


def format_table(headers, rows):
    """Return a Markdown table with its first column left-aligned and the others right-aligned."""
    first_width, *widths = (
        max(3, *map(len, column)) for column in zip(headers, *rows, strict=True)
    )
    separator = ["-" * first_width, *(":".rjust(width, "-") for width in widths)]
    lines = (
        [label.ljust(first_width), *map(str.rjust, values, widths, strict=True)]
        for label, *values in (headers, separator, *rows)
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
