"""The display of a run in progress."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from time import monotonic

import anyio
from rich.cells import chop_cells
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from agentloop import NodeResult, Usage, fold
from agentloop import events as ev
from agentloop.cli.formatting.quantities import format_usage
from agentloop.cli.formatting.text import escape_controls, format_line
from agentloop.cli.terminal.console import create_console, format_title, print_lines
from agentloop.cli.terminal.entry_formatter import EntryFormatter
from agentloop.values.budget import Amount

_FRAME_INTERVAL = 0.1  # seconds
_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class LiveView:
    """Prints permanent lines and, on a terminal, redraws the partial reply and a status line.

    A reply is printed permanently only after it is accepted, so a discarded attempt is erased.
    """

    def __init__(self, stored_entries: Sequence[ev.Entry], quiet: bool) -> None:
        self.stdout, self.stderr = create_console(sys.stdout), create_console(sys.stderr)
        self._previous_result = fold(stored_entries) if stored_entries else None
        self._usage = self._previous_result.usage if self._previous_result else Usage()
        self._is_quiet, self._last_reply = quiet, ""
        self._formatter = EntryFormatter(self.stderr, stored_entries)
        self._limits: dict[str, Amount] = {}
        self._buffered_lines: list[tuple[Console, Text]] = []
        self._reply_chunks: list[str] = []
        self._model_call_labels: dict[str, str] = {}
        """The status line label of each model call in progress, by run id."""
        self._start_time = monotonic()
        self._is_paused = False
        self._live_console = self.stderr if self.stderr.is_terminal else self.stdout
        self._is_animated = self._live_console.is_interactive and not quiet
        self._live: Live | None = None

    def handle_event(self, event: ev.Event) -> None:
        if self._is_quiet or isinstance(event, ev.ReasoningDelta):
            return
        if isinstance(event, ev.TextDelta):
            if self.stdout.is_terminal and not event.path:
                self._reply_chunks.append(event.text)
            return
        self._apply_entry(event)
        self._buffered_lines += [
            (self.stderr, line) for line in self._formatter.format_entry(event)
        ]
        if not (self._is_animated or self._is_paused):
            self.flush_lines()

    def print_warning(self, text: str) -> None:
        """Print `text` immediately, even if the view is quiet."""
        self._buffered_lines.append((self.stderr, format_title("warning", format_line(text))))
        self.flush_lines()

    def is_text_redundant(self, result: NodeResult[str]) -> bool:
        """Return whether a terminal can omit `result.text`.

        It can if the text is already displayed, or predates this resume and is not the output.
        """
        previous = self._previous_result
        is_stale = previous and previous.text == result.text and result.output is None
        return self.stdout.is_terminal and bool(is_stale or result.text == self._last_reply)

    def _apply_entry(self, entry: ev.Entry) -> None:
        match entry:
            case ev.RunOpened(path=()):
                self._limits = entry.limits
                label = "resuming" if self._previous_result else "run"
                self._add_progress_line(f"{label} {entry.run_id} · {entry.model}")
            case ev.AttemptStarted():
                path = self._formatter.display_paths.get_path(entry)
                self._model_call_labels[entry.run_id] = path[-1] if path else "model"
            case ev.AttemptEnded():
                self._apply_attempt_ended(entry)

    def _apply_attempt_ended(self, entry: ev.AttemptEnded) -> None:
        self._model_call_labels.pop(entry.run_id, None)
        self._usage += entry.usage
        if not entry.path:
            self._reply_chunks.clear()
            if self.stdout.is_terminal and entry.accepted and entry.message.text.strip():
                self._last_reply = entry.message.text
                reply = Text(escape_controls(self._last_reply).strip("\n"))
                self._buffered_lines.append((self.stdout, reply))
        if entry.usage.model_calls and not self.stderr.is_terminal:
            self._add_progress_line(format_usage(self._usage, self._limits))

    def _add_progress_line(self, text: str) -> None:
        self._buffered_lines.append((self.stderr, Text(escape_controls(text), "dim")))

    async def run_redraw_loop(self) -> None:
        while self._is_animated:
            if not self._is_paused:
                self._draw_frame()
            await anyio.sleep(_FRAME_INTERVAL)

    @contextmanager
    def pause_output(self) -> Iterator[None]:
        """Stop redrawing during a prompt. Lines are buffered and printed afterward."""
        self.flush_lines()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _draw_frame(self) -> None:
        if self._buffered_lines:
            self.flush_lines()
        if self._live is None:  # a restarted Live would erase as many rows as its last frame had
            self._live = Live(
                console=self._live_console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(self._build_frame(), refresh=True)

    def flush_lines(self) -> None:
        """Erase the redrawn region, and print the buffered lines."""
        if self._live is not None:
            self._live.stop()
            self._live = None
        lines, self._buffered_lines = self._buffered_lines, []
        for console, group in groupby(lines, key=lambda pair: pair[0]):
            print_lines(console, [line for _, line in group])

    def _build_frame(self) -> RenderableType:
        width, height = self._live_console.size
        reply = "".join(self._reply_chunks)
        tail = escape_controls(reply[-width * height :]).expandtabs().strip("\n")
        rows = [row for line in tail.splitlines() for row in chop_cells(line, width) or [""]]
        status_rows = [self._format_status_line()] if self.stderr.is_terminal else []
        return Group(*map(Text, rows[-max(height - 2, 1) :]), *status_rows)

    def _format_status_line(self) -> Text:
        elapsed = monotonic() - self._start_time
        tool_names = (call.tool for call in self._formatter.running_calls.values())
        labels = dict.fromkeys([*self._model_call_labels.values(), *tool_names])
        activity = format_line(", ".join(labels))
        parts = format_usage(self._usage, self._limits), f"{elapsed:.0f} s", activity
        spinner = _SPINNER_FRAMES[int(elapsed / _FRAME_INTERVAL) % len(_SPINNER_FRAMES)]
        text = " · ".join(filter(None, parts))
        return Text.assemble(
            (spinner, "cyan"), (f" {text}", "dim"), no_wrap=True, overflow="ellipsis"
        )
