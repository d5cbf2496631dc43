"""Formats the feature benchmarks' results as Markdown tables."""

from tests.bench.features.meter import MODES
from tests.bench.report import format_number, format_table


def compute_growth(costs_by_mode):
    """Return the unit cost at ten times the base size ÷ at the base size, summed over all modes."""
    base_cost, large_cost = map(sum, zip(*costs_by_mode.values(), strict=True))
    return large_cost / base_cost


def format_feature_table(rows):
    modes = [", ".join(mode) for mode in MODES]
    headers = ["µs per unit", "Size", *modes, "Growth"]
    return format_table(headers, [_format_row(row, modes) for row in rows])


def format_command_table(rows):
    headers = ["Command", "Size", "µs per unit", "Growth"]
    return format_table(headers, [_format_row(row, ["cli"]) for row in rows])


def _format_row(row, modes):
    costs = row["costs"]
    cells = (format_number(costs[mode][0]) if mode in costs else "" for mode in modes)
    return [row["name"], f"{row['size']:,} {row['unit']}s", *cells, f"{compute_growth(costs):.2f}"]


def format_load_table(metrics):
    rows = [
        [label, *(f"{n:,}" if isinstance(n, int) else format_number(n) for n in values.values())]
        for label, values in metrics.items()
    ]
    return format_table(["Under load", "httpx", "aiohttp"], rows)
