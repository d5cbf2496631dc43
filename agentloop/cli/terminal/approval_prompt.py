"""The interactive approval prompt."""

import os
import sys
from collections.abc import Iterator
lazy import termios

import anyio
from rich.text import Text

from agentloop import PendingCall
from agentloop.cli.formatting.text import escape_controls, format_line, format_value
from agentloop.cli.terminal.console import print_lines
from agentloop.cli.terminal.live_view import LiveView
from agentloop.values.approval import Verdict

_PROMPT_DELAY = 0.05  # seconds
_CHOICES = "[y]es  [a]lways for these arguments  [n]o, or n REASON  [l]ater: "


def format_pending_call(call: PendingCall) -> Iterator[Text]:
    """Yield `call` without truncation, so that the user sees every argument being approved."""
    origin = f" from {'/'.join(call.path)}" if call.path else ""
    yield Text.assemble(("? ", "yellow"), (call.tool, "bold"), origin, (f"  {call.reason}", "dim"))
    for name, value in call.arguments.items():
        label = f"{format_line(name)}: "
        for line in escape_controls(format_value(value)).split("\n"):
            yield Text.assemble(("│ ", "yellow"), (label, "dim"), line)
            label = " " * len(label)


class ApprovalPrompt:
    """A policy that prompts the user on the terminal, for one call at a time."""

    def __init__(self, view: LiveView) -> None:
        self._view, self._lock = view, anyio.Lock()

    async def __call__(self, call: PendingCall) -> Verdict:
        if call.reason is None:
            return "allow"
        async with self._lock:
            await anyio.sleep(_PROMPT_DELAY)  # lets the preceding events be displayed first
            with self._view.pause_output():
                print_lines(self._view.stderr, list(format_pending_call(call)))
                while (verdict := _parse_verdict(call, await self._read_reply())) is None:
                    pass
                return verdict

    async def _read_reply(self) -> str:
        """Read a line without a worker thread, because a blocked thread cannot be cancelled."""
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # discard input typed before the prompt
        self._view.stderr.print(Text(_CHOICES, "yellow"), end="", soft_wrap=True)
        data = b""
        try:
            await anyio.wait_readable(sys.stdin)
            data = os.read(sys.stdin.fileno(), 4096)
        finally:
            if not data.endswith(b"\n"):
                self._view.stderr.line()
        return data.decode(errors="replace") or "later"


def _parse_verdict(call: PendingCall, reply: str) -> Verdict | None:
    choice, _, reason = reply.strip().partition(" ")
    match choice.lower().rstrip(",:"), reason:
        case (("y" | "yes"), ""):
            return call.approve()
        case (("a" | "always"), ""):
            return call.approve(remember=True)
        case (("n" | "no"), _):
            return call.deny(reason.strip())
        case (("l" | "later"), ""):
            return "ask"
    return None
