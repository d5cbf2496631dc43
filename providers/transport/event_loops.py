"""The connection pools of each event loop, which close when it ends."""

import gc
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import suppress
from weakref import ref
lazy import asyncio

import sniffio
from anyio.lowlevel import RunVar

from agentloop.providers.transport.pool import ChannelPool


class EventLoopPools:
    """A shared pool for each server, and a private one for each `owner` inside `async with`."""

    def __init__(self) -> None:
        self._pools: dict[Hashable, ChannelPool] = {}
        self._scope_counts: Counter[Hashable] = Counter()
        self._finalizer = self._close_at_shutdown()
        with suppress(StopIteration):  # The first iteration registers it with the event loop.
            self._finalizer.asend(None).send(None)

    def get_pool(self, owner: Hashable, origin: str, transport: str) -> ChannelPool:
        key = owner if owner in self._scope_counts else (origin, transport)
        if key not in self._pools:
            self._pools[key] = ChannelPool(origin.startswith("https:"), transport)
        return self._pools[key]

    def open_scope(self, owner: Hashable) -> None:
        self._scope_counts[owner] += 1

    async def close_scope(self, owner: Hashable) -> None:
        self._scope_counts -= Counter([owner])
        await self.close_unused_pool(owner)

    async def close_unused_pool(self, owner: Hashable) -> None:
        """Close the private pool after its last block and its last request have both ended."""
        pool = self._pools.get(owner)
        if pool and not (pool.request_count or owner in self._scope_counts):
            await self._pools.pop(owner).aclose()

    async def _close_pools(self) -> None:
        self._scope_counts.clear()
        while self._pools:
            await self._pools.popitem()[1].aclose()

    async def _close_at_shutdown(self) -> AsyncGenerator[None]:
        """Close the pools when the event loop finalizes async generators."""
        try:
            yield
        finally:
            await self._close_pools()
            del self._finalizer  # Its finalizer hook references the event loop.

    def attach_to_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Make `loop.close()` close the pools: it finalizes no async generator and has no hook."""
        close_loop = loop.close

        def close_pools_and_loop() -> None:
            if self._pools and not loop.is_running():
                if _can_run_cleanup(loop):
                    loop.run_until_complete(self._close_pools())
                self._pools.clear()  # The garbage collector closes any that remain.
            close_loop()

        loop.close = close_pools_and_loop  # type: ignore[method-assign]


def _can_run_cleanup(loop: asyncio.AbstractEventLoop) -> bool:
    """Running `loop` must not resume an abandoned task, or nest in a loop or a finalizer."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return False
    return not (asyncio.all_tasks(loop) or gc.is_finalized(loop))


_pools_reference: RunVar[Callable[[], EventLoopPools | None]] = RunVar("agentloop.providers.pools")


def get_event_loop_pools() -> EventLoopPools:
    reference = _pools_reference.get(None)
    if pools := reference and reference():
        return pools
    new_pools = EventLoopPools()
    _pools_reference.set(lambda: new_pools)
    if sniffio.current_async_library() == "asyncio":
        with suppress(AttributeError):  # An event loop in C may have read-only attributes.
            new_pools.attach_to_loop(asyncio.get_running_loop())
            # Connections reference their loop, so a strong `RunVar` value would keep it alive.
            _pools_reference.set(ref(new_pools))
    return new_pools
