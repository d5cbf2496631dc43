"""The open state of a SQL store, which any number of threads, event loops and forks share."""

from collections.abc import Callable

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from agentloop.errors import MisuseError
from agentloop.store import StoreError
from agentloop.stores.database import Database
from agentloop.util.forks import FORK_LOCK, ForkHandler, register_fork_handler


class DatabaseLifecycle(ForkHandler):
    """Keeps one `Database` per process, from the first `async with` until the last one ends."""

    def __init__(self, store_name: str, create_database: Callable[[], Database]) -> None:
        self._store_name, self._create_database = store_name, create_database
        self._database: Database | None = None
        self._is_open = False
        self._loop_tokens: list[EventLoopToken | None] = []
        """The event loop of each active `async with`, or `None` if a parent process entered it."""
        register_fork_handler(self)

    async def enter_store(self) -> None:
        with FORK_LOCK:
            if (token := current_token()) in self._loop_tokens:
                raise MisuseError(
                    f"This {self._store_name} is already open; enter it only once per event loop."
                )
            database = self._database = self._database or self._create_database()
            self._loop_tokens.append(token)
        try:
            await database.prepare_schema()
        except BaseException:
            await self.exit_store()
            raise
        self._is_open = True

    async def exit_store(self) -> None:
        with FORK_LOCK:
            if (token := current_token()) in self._loop_tokens:
                self._loop_tokens.remove(token)
            else:  # another event loop or process entered it
                del self._loop_tokens[:1]
            if self._loop_tokens:
                return
            database, self._database, self._is_open = self._database, None, False
        if database is None:
            return
        try:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(database.close, limiter=anyio.CapacityLimiter(1))
        except BaseException:  # a shield does not block asyncio's `Task.cancel`
            database.close()
            raise

    def get_database(self) -> Database:
        with FORK_LOCK:
            if not self._is_open:
                raise StoreError(
                    f"The store is not open. Use it inside `async with {self._store_name}(...)`."
                )
            self._database = self._database or self._create_database()
            return self._database

    def reset_in_child(self) -> None:
        self._database = None
        self._loop_tokens = [None] * len(self._loop_tokens)
