"""Delivery of events to sinks and logs. A sink can delay a run, but cannot change or end it."""

from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import suppress
from copy import deepcopy
from inspect import isawaitable
from traceback import format_exception

import anyio

from agentloop.events import ApprovalRequested, Entry, Event, EventSink
from agentloop.kernel.runtime.entry_log import get_logger, log_entry
from agentloop.util.cancellation import is_unrequested_cancellation
from agentloop.util.redaction import Redactor


class EventDispatcher:
    def __init__(self, run_id: str, sinks: Sequence[EventSink], redactor: Redactor) -> None:
        self._run_id, self._sinks = run_id, list(sinks)
        self._logger = get_logger()
        self.redactor = redactor
        self._tool_hooks = [hook for s in sinks if (hook := getattr(s, "enter_tool_context", None))]
        self.has_sinks = bool(sinks)
        self.backlog: list[Awaitable[object]] = []
        """The awaitables that async sinks returned. A publisher must call `drain_backlog`."""
        self._drain_lock = anyio.Lock(fast_acquire=True)

    def publish_event(self, event: Event) -> None:
        for sink in self._sinks:
            try:
                if (returned := sink(event)) is not None and isawaitable(returned):
                    self.backlog.append(returned)
            except Exception as error:
                self._log_sink_error(error)

    def publish_entry(self, entry: Entry) -> None:
        if self._logger is not None:
            with suppress(Exception):  # such as a closed pipe
                log_entry(self._logger, entry)
        # The memory store keeps this same object, and decisions are later checked against it.
        self.publish_event(deepcopy(entry) if type(entry) is ApprovalRequested else entry)

    def enter_tool_context(self, run_id: str, call_id: str) -> None:
        for hook in self._tool_hooks:
            try:
                hook(run_id, call_id)
            except Exception as error:
                self._log_sink_error(error)

    async def drain_backlog(self) -> None:
        async with self._drain_lock:
            while self.backlog:
                try:
                    await self.backlog.pop(0)
                except BaseException as error:
                    if not (isinstance(error, Exception) or is_unrequested_cancellation(error)):
                        raise
                    self._log_sink_error(error)

    def discard_backlog(self) -> None:
        for coroutine in [item for item in self.backlog if isinstance(item, Coroutine)]:
            coroutine.close()

    def _log_sink_error(self, error: BaseException) -> None:
        """Log the traceback as text: a renderer would print the frames' locals from `exc_info`."""
        if self._logger is not None:
            with suppress(Exception):
                trace = self.redactor.redact_error("".join(format_exception(error)))
                self._logger.bind(run_id=self._run_id).error("event_sink_failed", exception=trace)
