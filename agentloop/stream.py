"""The caller's view of a live run: its events, `stop` and `steer`."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Self

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentloop.errors import MisuseError
from agentloop.events import Event
from agentloop.kernel.node_run import RunNode
from agentloop.kernel.runtime.controller import RunHandle
from agentloop.nodes.input import NodeInput
from agentloop.nodes.result import NodeResult
from agentloop.util.sanitization import sanitize_text
from agentloop.util.validation import is_blank

_MAX_BUFFERED_EVENTS = 64


class RunStream[T = str]:
    """An async iterator of a run's events. A slow consumer delays only its own run."""

    run_id: str

    def __init__(self) -> None:
        self._handle = RunHandle(self._buffer_event, self._wait_for_consumer)
        # An anyio memory stream costs many times more than a deque for each text delta.
        self._events: deque[Event] = deque()
        self._change_event: anyio.Event | None = None
        self._result: NodeResult[T] | None = None
        self._error: Exception | None = None
        self._is_open = self._is_done = self._is_closed = False

    @property
    def result(self) -> NodeResult[T]:
        if self._result is None:
            raise MisuseError("The run has not ended; read its events, or exit its block, first.")
        return self._result

    def stop(self, *, force: bool = False) -> None:
        """Terminate the run as `cancelled`, keeping its partial work, unless it has ended.

        Without `force`, a started write that is not idempotent has `Tuning.stop_grace` to finish.
        """
        self._handle.request_stop(force)
        self._notify_change()

    def steer(self, text: str) -> None:
        """Add a user message after the current batch. The run cannot complete without a reply."""
        if not isinstance(text, str) or is_blank(text):
            raise MisuseError("A steering message must be text that is not blank.")
        if self._handle.has_ended:
            raise MisuseError("The run has ended; start another with its messages as history.")
        self._handle.steering_queue.append(sanitize_text(text))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            self._notify_change()
            if self._is_done:
                await checkpoint_if_cancelled()
                self._raise_error()
                raise StopAsyncIteration
            await self._wait_for_change()
        return self._events.popleft()

    def _buffer_event(self, event: Event) -> Awaitable[None] | None:
        if self._is_closed:
            return None
        self._events.append(event)
        if self._change_event is not None:
            self._notify_change()
        return self._wait_until_drained() if len(self._events) >= _MAX_BUFFERED_EVENTS else None

    async def _wait_until_drained(self) -> None:
        while self._events and not (self._handle.is_stop_requested or self._handle.has_ended):
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        self._change_event = self._change_event or anyio.Event()
        await self._change_event.wait()

    def _notify_change(self) -> None:
        if self._change_event is not None:
            self._change_event.set()
            self._change_event = None

    async def _wait_for_consumer(self, run_id: str) -> None:
        """Suspend the run until the block is entered, so the caller can steer its first step."""
        self.run_id, self._is_open = run_id, True
        self._notify_change()
        await self._wait_for_change()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def _run_node(self, run_node: RunNode, input: NodeInput[T]) -> None:
        try:
            self._result = await run_node(input, _origin=self._handle)
        except Exception as error:
            self._error = error
        finally:
            self._is_done = True
            self._notify_change()


@asynccontextmanager
async def open_stream[T](run_node: RunNode, input: NodeInput[T]) -> AsyncIterator[RunStream[T]]:
    stream = RunStream[T]()
    caller_error, is_entered = None, False
    async with anyio.create_task_group() as group:
        group.start_soon(stream._run_node, run_node, input)
        try:
            while not (stream._is_open or stream._is_done):
                await stream._wait_for_change()
            await checkpoint_if_cancelled()
            stream._raise_error()
            stream._notify_change()
            is_entered = True
            yield stream
        except BaseException as error:  # the task group would wrap it in an exception group
            caller_error = error
        stream._is_closed = True
        stream.stop()
        if not is_entered:
            group.cancel_scope.cancel()  # the run may still be loading, which `stop` cannot cancel
    if caller_error is not None:
        raise caller_error
    await checkpoint_if_cancelled()  # a run that was cancelled from outside has no result
    stream._raise_error()
