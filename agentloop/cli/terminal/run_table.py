"""The output of `runs`. It does not use a rich table, which takes seconds for 10,000 rows."""

import sys
from collections.abc import Iterator, Sequence

import click
from pydantic_core import to_json

from agentloop.cli.formatting.quantities import format_timestamp, format_usd
from agentloop.cli.formatting.severity import TERMINAL_COLORS, get_severity
from agentloop.cli.formatting.text import escape_controls, escape_json_controls
from agentloop.store import RunInfo

_DEFAULT_TERMINAL_LIMIT = 20
_HEADINGS = "ID", "STATUS", "UPDATED", "TOKENS", "COST", "AGENT"


def print_runs(runs: Sequence[RunInfo], limit: int | None, as_json: bool) -> None:
    if as_json:
        click.echo(escape_json_controls(to_json(runs[:limit], indent=2).decode()))
        return
    if not runs:
        click.echo("No runs.", err=True)
        return
    listed_runs = runs[: limit or (_DEFAULT_TERMINAL_LIMIT if sys.stdout.isatty() else None)]
    click.echo("\n".join(_format_table([_HEADINGS, *map(_format_cells, listed_runs)])))
    if limit is None and (omitted_count := len(runs) - len(listed_runs)):
        click.echo(f"… and {omitted_count:,} older; --limit shows more.", err=True)


def _format_cells(run: RunInfo) -> tuple[str, ...]:
    return (
        escape_controls(run.run_id),
        run.status,
        format_timestamp(run.updated),
        f"{run.usage.total_tokens:,}",
        "-" if run.usage.cost_usd is None else format_usd(run.usage.cost_usd),
        escape_controls(run.name),
    )


def _format_table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    row_format = "{{:{}}}  {{:{}}}  {{:{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(*widths)
    yield click.style(row_format.format(*rows[0]), dim=True)
    for run_id, status, *other_cells in rows[1:]:
        color = TERMINAL_COLORS[get_severity(status)]
        status_cell = click.style(status.ljust(widths[1]), fg=color)
        yield row_format.format(run_id, status_cell, *other_cells)
