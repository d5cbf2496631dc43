"""The streamable HTTP and stdio transports for an MCP server."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream, Process, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from agentloop.tools.process import OutputCapture, open_process_group
from agentloop.util.sanitization import sanitize_json

_MAX_MESSAGE_BYTES = 64 << 20
_EXIT_SECONDS = 1.0  # for a server to exit after its stdin is closed
_LINGER_SECONDS = 0.2  # for EOF after it exits: its child process may keep the pipe open
_CLOSED_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

type Streams = tuple[Any, Any]


@dataclass(slots=True)
class HttpTransport:
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    is_closed: bool = False
    _status_error: str = ""

    @property
    def name(self) -> str:
        return urlsplit(self.url).hostname or ""  # any other part of the URL can contain a key

    def get_diagnostics(self) -> str:
        return self._status_error

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Streams]:
        # The SDK's errors omit the HTTP status.
        async def record_status(response: httpx2.Response) -> None:
            self._status_error = f"HTTP status {response.status_code}" if response.is_error else ""

        timeout = httpx2.Timeout(30, read=None)  # a call has its own deadline
        async with (
            httpx2.AsyncClient(
                headers=self.headers, timeout=timeout, event_hooks={"response": [record_status]}
            ) as client,
            streamable_http_client(
                self.url,
                http_client=client,
                max_sse_event_size=_MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


@dataclass(slots=True)
class StdioTransport:
    """Replaces the SDK's transport, which leaves a server's children running when it exits."""

    command: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: Path | None
    is_closed: bool = False
    _stderr: OutputCapture = field(default_factory=lambda: OutputCapture(2000))

    @property
    def name(self) -> str:
        return Path(self.command[0]).name

    def get_diagnostics(self) -> str:
        return self._stderr.get_text(is_error=True)

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[Streams]:
        incoming, read_stream = anyio.create_memory_object_stream[SessionMessage]()
        write_stream, outgoing = anyio.create_memory_object_stream[SessionMessage]()
        with incoming, read_stream, write_stream, outgoing:
            async with anyio.create_task_group() as tasks:
                await tasks.start(self._run_process, incoming, outgoing)
                try:
                    yield read_stream, write_stream
                finally:
                    tasks.cancel_scope.cancel()

    async def _run_process(
        self,
        incoming: ObjectSendStream[SessionMessage],
        outgoing: ObjectReceiveStream[SessionMessage],
        task_status: TaskStatus[None],
    ) -> None:
        env = get_default_environment() | self.env
        async with open_process_group(self.command, env=env, cwd=self.cwd) as process:
            task_status.started()
            try:
                async with anyio.create_task_group() as pipe_tasks:

                    async def close_after(
                        operation: Callable[..., Awaitable[object]], *args: Any
                    ) -> None:
                        await operation(*args)
                        self.is_closed = True
                        deadline = anyio.current_time() + _LINGER_SECONDS
                        pipe_tasks.cancel_scope.deadline = min(
                            pipe_tasks.cancel_scope.deadline, deadline
                        )

                    pipe_tasks.start_soon(self._stderr.read_stream, process.stderr)
                    pipe_tasks.start_soon(close_after, _read_messages, process, incoming)
                    pipe_tasks.start_soon(close_after, _write_messages, process, outgoing)
                    pipe_tasks.start_soon(close_after, process.wait)
            finally:
                with anyio.move_on_after(_EXIT_SECONDS, shield=True):
                    await incoming.aclose()
                    await outgoing.aclose()
                    assert process.stdin is not None
                    await process.stdin.aclose()
                    await process.wait()


async def _read_messages(process: Process, incoming: ObjectSendStream[SessionMessage]) -> None:
    assert process.stdout is not None
    lines = BufferedByteReceiveStream(process.stdout)
    with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *_CLOSED_ERRORS):
        while True:
            line = (await lines.receive_until(b"\n", _MAX_MESSAGE_BYTES)).decode(errors="replace")
            try:
                message = jsonrpc_message_adapter.validate_json(sanitize_json(line), by_name=False)
            except ValueError:
                continue  # many servers print a banner or a log line here
            await incoming.send(SessionMessage(message))


async def _write_messages(process: Process, outgoing: ObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin is not None
    with suppress(*_CLOSED_ERRORS):
        async for item in outgoing:
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            await process.stdin.send(line.encode() + b"\n")
