"""Process groups that are terminated when their context exits, and capture of their output."""

import os
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, Process

from agentloop.tools.secret_boundaries import SECRET_MARGIN, SecretBoundaries

_GRACE_SECONDS = 0.5  # between SIGTERM and SIGKILL, for cleanup such as git's lock file


@asynccontextmanager
async def open_process_group(command: Sequence[str], **options: Any) -> AsyncIterator[Process]:
    process: Process | None = None
    start_error: Exception | None = None

    async def start_process() -> None:
        nonlocal process, start_error
        try:
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(command, start_new_session=True, **options)
        except Exception as error:
            start_error = error

    try:
        # Use a separate task, since asyncio's `Task.cancel` bypasses a shielded scope. A cancelled
        # `open_process` would kill only the group leader, and then wait for the other processes.
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(start_process)
        if start_error is not None:
            raise start_error
        assert process is not None
        yield process
    finally:
        if process is not None:
            with anyio.CancelScope(shield=True):
                try:
                    await terminate_process_group(process)
                finally:
                    await process.aclose()


async def terminate_process_group(process: Process) -> None:
    is_alive = _send_signal(process, signal.SIGTERM)
    try:
        with anyio.move_on_after(_GRACE_SECONDS):
            while is_alive:
                await anyio.sleep(0.005)
                # Reading `returncode` makes trio reap the leader.
                is_alive = process.returncode is None or _send_signal(process, 0)
    finally:
        if is_alive:
            _send_signal(process, signal.SIGKILL)


def _send_signal(process: Process, signal_number: int) -> bool:
    """Return whether any process of the group received the signal."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal_number)
        return True
    return False


class OutputCapture:
    """Stores the head and the tail of a stream of any length, `limit` bytes in total."""

    def __init__(self, limit: int) -> None:
        self._head_size = limit // 2
        self._tail_size = limit - self._head_size
        self._buffer = bytearray()
        self._dropped_bytes = 0
        self.closed = anyio.Event()

    async def read_stream(self, stream: ByteReceiveStream | None) -> None:
        assert stream is not None
        # The margins show whether the head ends, or the tail starts, inside a secret.
        gap_start = self._head_size + SECRET_MARGIN
        max_size = gap_start + SECRET_MARGIN + self._tail_size
        with suppress(anyio.ClosedResourceError):
            async for chunk in stream:
                self._buffer += chunk
                if (excess := len(self._buffer) - max_size) > 0:
                    del self._buffer[gap_start : gap_start + excess]
                    self._dropped_bytes += excess
        self.closed.set()

    def get_text(self, *, is_error: bool) -> str:
        data = bytes(self._buffer)
        if len(data) > self._head_size + self._tail_size:
            boundaries = SecretBoundaries(is_error=is_error)
            head_end = boundaries.find_start(data, self._head_size)
            tail_start = boundaries.find_end(data, len(data) - self._tail_size)
            note = f"\n[{self._dropped_bytes + tail_start - head_end:,} bytes left out]\n"
            data = data[:head_end] + note.encode() + data[tail_start:]
        return data.decode(errors="replace").rstrip("\n")
