"""Threads for sync tools. A thread cannot be killed, so one that outlives its call is tracked."""

from collections.abc import Callable

import anyio

from agentloop.util.forks import FORK_LOCK

_POLL_SECONDS = 0.02

# Process-wide, because any event loop of the process may resume a run.
_abandoned_writers: dict[object, str] = {}  # the tree's nonce, by call token


async def run_in_thread[T](function: Callable[[], T], tree_nonce: str, is_write: bool) -> T:
    token, is_running, is_awaited = object(), False, True

    def run_function() -> list[T]:  # a list, because trio rejects a thread that returns a coroutine
        nonlocal is_running
        with FORK_LOCK:
            if not is_awaited:
                return []
            is_running = True
        try:
            return [function()]
        finally:
            with FORK_LOCK:
                is_running = False
                _abandoned_writers.pop(token, None)

    try:
        # With the default limiter, the timeout would include waiting for other runs' threads.
        limiter = anyio.CapacityLimiter(1)
        [value] = await anyio.to_thread.run_sync(
            run_function, abandon_on_cancel=True, limiter=limiter
        )
        return value
    finally:
        with FORK_LOCK:
            is_awaited = False
            if is_running and is_write:
                _abandoned_writers[token] = tree_nonce


def has_abandoned_writer(tree_nonce: str) -> bool:
    with FORK_LOCK:
        return tree_nonce in _abandoned_writers.values()


async def wait_for_abandoned_writers(tree_nonce: str, timeout: float) -> bool:
    """Return whether all abandoned writing threads of the tree ended within `timeout` seconds."""
    with anyio.move_on_after(timeout):
        while has_abandoned_writer(tree_nonce):
            await anyio.sleep(_POLL_SECONDS)
    return not has_abandoned_writer(tree_nonce)
