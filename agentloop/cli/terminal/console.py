"""Console output. Untrusted text is passed only as `Text`, and never parsed as markup."""

from typing import TextIO

from rich.console import Console
from rich.text import Text

from agentloop.cli.formatting.severity import TERMINAL_COLORS, Severity

_ICONS: dict[Severity, str] = {"info": "·", "success": "✓", "warning": "!", "error": "✗"}


def create_console(file: TextIO) -> Console:
    # force_terminal overrides FORCE_COLOR, which would enable redrawing in a log file.
    return Console(file=file, force_terminal=file.isatty(), markup=False, highlight=False)


def print_lines(console: Console, lines: list[Text]) -> None:
    if console.is_terminal:
        console.print(Text("\n").join(lines), soft_wrap=True)
    else:
        print(*(line.plain for line in lines), sep="\n", file=console.file, flush=True)


def format_title(severity: Severity, title: str) -> Text:
    """Return `title` with the icon and color of `severity`."""
    return Text.assemble((f"{_ICONS[severity]} {title}", TERMINAL_COLORS[severity]))
