"""The commands that call no model: `runs`, `show`, `report`, `export` and `delete`."""

from pathlib import Path

import click

from agentloop import MisuseError, TerminationKind
from agentloop.cli.commands.decorators import add_run_id_argument, wrap_store_command
from agentloop.cli.formatting.text import escape_controls
from agentloop.cli.storage import (
    SETTINGS_KEY,
    StoreLocation,
    build_unknown_run_error,
    load_journal,
    validate_run_id,
)
from agentloop.util.private_files import write_private_file
lazy from agentloop.cli.report.renderer import render_report
lazy from agentloop.cli.terminal.run_history import print_stored_run
lazy from agentloop.cli.terminal.run_table import print_runs
lazy from agentloop.testing import export_transcript

_add_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_add_output_option = click.option(
    "-o", "--output", "output_path", type=click.Path(dir_okay=False, path_type=Path), required=True
)


@click.command("runs")
@click.option("-n", "--limit", type=click.IntRange(1), help="Default: 20 on a terminal, else all.")
@click.option(
    "--status",
    metavar="KIND",
    type=click.Choice(["running", *map(str, TerminationKind)]),
    help="Only runs with this termination kind, or `running`.",
)
@_add_json_option
@wrap_store_command
async def list_runs(
    location: StoreLocation, limit: int | None, status: str | None, as_json: bool
) -> None:
    """List the stored runs, the most recent first."""
    async with location.open_store() as store:
        runs = [info for info in await store.runs() if status in (None, info.status)]
    print_runs(runs, limit, as_json)


@click.command("show")
@add_run_id_argument
@_add_json_option
@wrap_store_command
async def show_run(location: StoreLocation, run_id: str, as_json: bool) -> None:
    """Print a run's calls, its termination and its pending calls."""
    async with location.open_store() as store:
        entries = await load_journal(store, run_id)
        has_settings = await store.get_text(run_id, SETTINGS_KEY) is not None
    print_stored_run(entries, location if has_settings else None, as_json)


@click.command("report")
@add_run_id_argument
@_add_output_option
@wrap_store_command
async def write_report(location: StoreLocation, run_id: str, output_path: Path) -> None:
    """Write a run as one self-contained HTML page."""
    async with location.open_store() as store:
        _validate_output_path(output_path, location)
        entries = await load_journal(store, run_id)
    write_private_file(output_path, render_report(entries).encode())
    click.echo(f"Wrote {escape_controls(str(output_path))}", err=True)


@click.command("export")
@add_run_id_argument
@_add_output_option
@wrap_store_command
async def export_run(location: StoreLocation, run_id: str, output_path: Path) -> None:
    """Write a run as a fixture that tests can replay."""
    async with location.open_store() as store:
        _validate_output_path(output_path, location)
        await load_journal(store, run_id)
        transcript = await export_transcript(store, run_id)
    transcript.save(output_path)
    click.echo(f"Wrote {escape_controls(str(output_path))}", err=True)


def _validate_output_path(output_path: Path, location: StoreLocation) -> None:
    if location.path and output_path.exists() and output_path.samefile(location.path):
        raise MisuseError(f"--output {output_path} is the store file. Use another path.")


@click.command("delete")
@click.argument("run_ids", metavar="ID...", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Also delete a run that has not terminated.")
@wrap_store_command
async def delete_runs(location: StoreLocation, run_ids: tuple[str, ...], force: bool) -> None:
    """Delete runs permanently. Their spend still counts toward their session."""
    async with location.open_store() as store:
        statuses = {info.run_id: info.status for info in await store.runs()}
        for run_id in map(validate_run_id, run_ids):
            if run_id not in statuses:
                raise build_unknown_run_error(run_id)
            if statuses[run_id] == "running" and not force:
                raise MisuseError(
                    f"Run {run_id!r} has not terminated. If its process crashed, add --force."
                )
        for run_id in dict.fromkeys(run_ids):
            await store.delete(run_id)
            click.echo(f"Deleted {run_id}", err=True)


COMMANDS = list_runs, show_run, write_report, export_run, delete_runs
