"""Virtual time, which advances to the next timer when all tasks sleep, and a seeded clock."""

import asyncio
import random
import selectors
from typing import Any

import anyio

from agentloop.util.clock import Clock


def virtual_time(backend: str) -> tuple[str, dict[str, Any]]:
    """Return the backend and its options, for the `anyio_backend` fixture or for `anyio.run`.

    The clock does not wait for threads or sockets, so their timeouts expire immediately.
    """
    if backend == "trio":
        from trio.testing import MockClock

        return backend, {"clock": MockClock(autojump_threshold=0)}
    return backend, {"loop_factory": _VirtualTimeLoop}


class _VirtualTimeSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(None if timeout is None else 0)
        if timeout and not ready:
            self.now += timeout
        return ready


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._virtual_selector = _VirtualTimeSelector()
        super().__init__(self._virtual_selector)

    def time(self) -> float:
        return self._virtual_selector.now


class SeededClock(Clock):
    """Derives timestamps from the event loop's clock, and jitter and ids from `seed`."""

    def __init__(self, seed: int | str = 0) -> None:
        self._random = random.Random(seed)

    def now(self) -> float:
        return 1_800_000_000 + anyio.current_time()

    def jitter(self) -> float:
        return self._random.random()

    def new_id(self) -> str:
        return self._random.randbytes(10).hex()
