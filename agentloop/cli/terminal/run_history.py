"""The output of `show`: a stored run from its prompt to its termination."""

import sys
from collections.abc import Iterator, Sequence

from rich.text import Text

from agentloop import RunOpened, RunStarted, fold
from agentloop.cli.formatting.quantities import format_timestamp
from agentloop.cli.formatting.text import escape_controls, format_line
from agentloop.cli.journal import find_last_run_opened, get_run_status
from agentloop.cli.storage import StoreLocation
from agentloop.cli.terminal.console import create_console, print_lines
from agentloop.cli.terminal.entry_formatter import EntryFormatter
from agentloop.cli.terminal.result_summary import format_next_commands, format_summary, print_json
from agentloop.events import Entry


def print_stored_run(
    entries: Sequence[Entry], location: StoreLocation | None, as_json: bool
) -> None:
    """Print a run. `location` is `None` if the command line cannot resume it."""
    result, status = fold(entries), get_run_status(entries)
    if as_json:
        print_json(result)
        return
    console = create_console(sys.stdout)
    lines = list(_format_history(entries, EntryFormatter(console)))
    if result.text:
        lines += Text(), Text(escape_controls(result.text).strip("\n")), Text()
    run_opened = find_last_run_opened(entries)
    lines += format_summary(result, status, run_opened.limits, run_opened.clamped)
    print_lines(console, [*lines, *format_next_commands(result, status, location)])


def _format_history(entries: Sequence[Entry], formatter: EntryFormatter) -> Iterator[Text]:
    label = "run"
    for entry in entries:
        match entry:
            case RunStarted(path=()):
                yield Text(format_line(entry.prompt.text, 400), "bold")
            case RunOpened(path=()):
                header = f"{label} {entry.run_id} · {entry.model} · {format_timestamp(entry.at)}"
                yield Text(escape_controls(header), "dim")
                label = "resumed"
        yield from formatter.format_entry(entry)
    yield from formatter.flush_unfinished_calls()
