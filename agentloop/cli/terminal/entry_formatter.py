"""Formatting of journal entries as terminal lines."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from agentloop import events as ev
from agentloop.cli.formatting.entry_notes import Note, build_note
from agentloop.cli.formatting.quantities import format_duration
from agentloop.cli.formatting.severity import Severity, get_fault_severity, get_severity
from agentloop.cli.formatting.text import format_line, format_value
from agentloop.cli.journal import DisplayPaths
from agentloop.cli.terminal.console import format_title
from agentloop.util.serialization import parse_arguments


class EntryFormatter:
    """Formats the entries of one journal, which must be passed in order."""

    def __init__(self, console: Console, stored_entries: Sequence[ev.Entry] = ()) -> None:
        self.running_calls: dict[tuple[str, str], ev.CallStarted] = {}
        self.display_paths = DisplayPaths()
        self._arguments: dict[tuple[str, str], str] = {}
        self._width = console.width if console.is_terminal else None
        for entry in stored_entries:
            self._apply_entry(entry)

    def _apply_entry(self, entry: ev.Entry) -> None:
        self.display_paths.apply_entry(entry)
        if isinstance(entry, ev.AttemptEnded):
            self._arguments |= {(entry.run_id, c.id): c.arguments for c in entry.message.calls}

    def format_entry(self, entry: ev.Entry) -> Iterator[Text]:
        self._apply_entry(entry)
        path = self.display_paths.get_path(entry)
        match entry:
            case ev.RunStarted() if path:
                title = Text(f"→ {path[-1]}:", "cyan")
                yield self._format_truncated_line(path[:-1], title, entry.prompt.text)
            case ev.CallStarted():
                self.running_calls[entry.run_id, entry.call_id] = entry
            case ev.CallFinished(result=result):
                self.running_calls.pop((entry.run_id, result.call_id), None)
                is_ok = result.status == "ok"
                outcome = format_duration(entry.duration) if is_ok else result.status
                severity = get_severity(result.status)
                yield self._format_call(entry, result.call_id, result.tool, severity, outcome)
                if not is_ok:
                    yield self._format_truncated_line(path, Text(" "), result.text)
            case ev.AttemptEnded(fault=fault) if fault:
                yield _format_note(
                    path, Note(get_fault_severity(fault), entry.model, fault.message)
                )
            case ev.RunStopped() if not path:
                yield from self.flush_unfinished_calls()
            case ev.RunStopped(termination=termination) if termination.kind != "completed":
                kind = termination.kind
                yield _format_path_prefix(path) + format_title(get_severity(kind), kind)
            case _ if note := build_note(entry):
                yield _format_note(path, note)

    def flush_unfinished_calls(self) -> Iterator[Text]:
        """Yield a line for each call that started and has no result, and clear those calls."""
        calls, self.running_calls = self.running_calls.values(), {}
        for call in calls:
            yield self._format_call(call, call.call_id, call.tool, "warning", "unfinished")

    def _format_call(
        self, entry: ev.Entry, call_id: str, tool: str, severity: Severity, outcome: str
    ) -> Text:
        title = format_title(severity, "") + Text(format_line(tool, 64), "bold")
        arguments = _format_arguments(self._arguments[entry.run_id, call_id])
        path = self.display_paths.get_path(entry)
        return self._format_truncated_line(path, title, arguments, f"  {outcome}")

    def _format_truncated_line(
        self, path: tuple[str, ...], title: Text, text: str, suffix: str = ""
    ) -> Text:
        """Return a line in which `text` is truncated to the terminal's width."""
        prefix, body = _format_path_prefix(path) + title, Text(f" {format_line(text)}".rstrip())
        if self._width:
            available_width = self._width - prefix.cell_len - len(suffix) - 1
            body.truncate(max(available_width, 20), overflow="ellipsis")
        return Text.assemble(prefix, body, (suffix, "dim"))


def _format_path_prefix(path: tuple[str, ...]) -> Text:
    return Text.assemble(*((f"{name} / ", "dim") for name in path))


def _format_note(path: tuple[str, ...], note: Note) -> Text:
    title = format_title(note.severity, f"{format_line(note.title)}: ")
    return Text.assemble(_format_path_prefix(path), title, format_line(note.text, 1000))


def _format_arguments(arguments: str) -> str:
    try:
        parsed = parse_arguments(arguments)
    except ValueError:
        return arguments
    return " ".join(f"{name}={format_value(value)}" for name, value in parsed.items())
