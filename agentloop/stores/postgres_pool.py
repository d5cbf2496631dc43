"""A PostgreSQL connection pool that belongs to one process."""

import os
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg_pool import ConnectionPool

from agentloop.util.forks import ForkHandler, register_fork_handler

# A stalled worker must not keep a budget's lock, and an acknowledged commit must be on disk.
_SESSION_SETUP_SQL = """SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""


class ProcessPool(ConnectionPool[Any], ForkHandler):
    """Connects on demand. A forked child closes its copies of the sockets, and sends nothing."""

    def __init__(self, settings: dict[str, Any], max_connections: int) -> None:
        self._settings = settings
        self._is_inherited = False
        self._sockets = WeakKeyDictionary[object, tuple[int, os.stat_result]]()
        """Each connection's descriptor, and its identity, because the number may be reused."""
        super().__init__(
            kwargs=settings,
            min_size=0,
            max_size=max_connections,
            configure=self._configure_session,
            reconnect_timeout=0.5,  # each transaction is retried; the pool's backoff grows too long
            open=True,
        )
        register_fork_handler(self)

    def connect_unpooled(self) -> psycopg.Connection[Any]:
        """Return a new connection. Unlike the pool, this raises the cause of a failure."""
        connection = psycopg.connect(**self._settings)
        try:
            self._configure_session(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _configure_session(self, connection: psycopg.Connection[Any]) -> None:
        with suppress(OSError):  # a socket is not a file descriptor on Windows
            self._sockets[connection] = connection.fileno(), os.fstat(connection.fileno())
        connection.execute(_SESSION_SETUP_SQL)

    def reset_in_child(self) -> None:
        # An open copy would keep the parent's session, and its locks, after the parent exits.
        self._is_inherited = True
        while self._sockets:
            descriptor, identity = self._sockets.popitem()[1]
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), identity):
                    os.close(descriptor)

    def __del__(self) -> None:
        # The finalizer joins threads, which is impossible in a child and at interpreter exit.
        if not (self._is_inherited or sys.is_finalizing()):
            super().__del__()
