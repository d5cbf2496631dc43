"""Stopping a run on a signal: first with a grace period for its writes, then by force."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

from agentloop import NodeSpec, RunStream, Tuning
from agentloop.events import CallFinished, CallStarted, Event

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class StopSignalHandler:
    def __init__(self, spec: NodeSpec[Any], print_warning: Callable[[str], None]) -> None:
        self.first_signal: int | None = None
        self._spec, self._print_warning = spec, print_warning
        self._running_writes: dict[tuple[str, str], str] = {}
        """The tool name of each call that a stop waits for, by run id and call id."""

    def handle_event(self, event: Event) -> None:
        if isinstance(event, CallStarted) and self._has_grace_period(event):
            self._running_writes[event.run_id, event.call_id] = event.tool
        elif isinstance(event, CallFinished):
            self._running_writes.pop((event.run_id, event.result.call_id), None)

    def _has_grace_period(self, call: CallStarted) -> bool:
        spec = self._spec
        for child_name in call.path:
            spec = next(child for child in spec.iter_child_specs() if child.name == child_name)
        return not (call.repeatable or spec.tools_by_name[call.tool].interruptible)

    async def stop_on_signals(self, run: RunStream[str]) -> None:
        """The first signal stops `run` and the second forces it. A third has its default effect."""
        handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        with anyio.open_signal_receiver(*handled) as signals:
            self.first_signal = await anext(signals)
            run.stop()
            if self._running_writes:
                self._report_running_writes()
            while await anext(signals) == signal.SIGHUP:
                pass  # a terminal that closes can send it twice
        run.stop(force=True)

    def _report_running_writes(self) -> None:
        tool_names = ", ".join(dict.fromkeys(self._running_writes.values()))
        with suppress(OSError):  # the terminal is closed after SIGHUP
            self._print_warning(
                f"stopping: waiting up to {Tuning().stop_grace:g} s for {tool_names} to finish; "
                "press Ctrl-C again to force the stop"
            )
