"""A `Database` on psycopg's pool. Transactions run in threads and retry on transient errors."""

import os
from collections.abc import Callable
from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

import anyio
import psycopg
from anyio.lowlevel import current_token
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import PoolClosed, PoolTimeout

from agentloop.errors import MisuseError
from agentloop.store import StoreError
from agentloop.stores.database import (
    AccessMode,
    Cursor,
    Database,
    Transaction,
    check_schema_version,
    create_tables,
)
from agentloop.stores.postgres_pool import ProcessPool

_DEFAULT_SETTINGS = {
    "fallback_application_name": "agentloop",
    "connect_timeout": "10",
    # Detect an unresponsive server in about 10 seconds.
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}

# SQLSTATE prefixes: a lost connection, a deadlock, a lock, a shutdown, a timeout, a failover.
_TRANSIENT_SQLSTATES = ("08", "40", "55P03", "57P", "25P03", "25006")


class _PostgresTransaction(Transaction):
    now_sql = "date_part('epoch', statement_timestamp())"

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection

    def execute(self, sql: str, *parameters: object) -> Cursor:
        return self._connection.execute(sql.replace("?", "%s"), parameters or None)

    def acquire_lock(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", f"agentloop {name}")


class PostgresDatabase(Database):
    def __init__(self, settings: dict[str, Any], timeout: float, max_connections: int) -> None:
        self._timeout = timeout
        self._pool = ProcessPool(settings, max_connections)
        self._thread_limiters = WeakKeyDictionary[object, anyio.CapacityLimiter]()
        """By event loop, because a limiter is not thread-safe."""

    async def prepare_schema(self) -> None:
        try:
            with anyio.fail_after(self._timeout):
                await self._run_in_thread(self._create_or_check_tables)
        except (psycopg.Error, TimeoutError) as error:
            raise StoreError(
                f"Cannot open the PostgreSQL store: {_describe_error(error)}"
            ) from None

    def close(self) -> None:
        self._pool.close()

    async def run_transaction[T](
        self, access: AccessMode, operation: Callable[[Transaction], T]
    ) -> T:
        last_error: Exception = TimeoutError()
        abandoned, retry_delay = Event(), 0.005
        with anyio.move_on_after(self._timeout):
            while True:
                try:
                    return await self._run_in_thread(
                        self._attempt_transaction, access, operation, abandoned
                    )
                except psycopg.Error as error:
                    if not _is_transient(error):
                        raise StoreError(
                            f"PostgreSQL rejected the transaction: {_describe_error(error)}"
                        ) from None
                    last_error = error
                except BaseException:
                    abandoned.set()
                    raise
                await anyio.sleep(retry_delay := min(2 * retry_delay, 0.5))
        raise StoreError(
            f"PostgreSQL was unavailable for {self._timeout:g} s: {_describe_error(last_error)}"
        )

    async def _run_in_thread[T](self, function: Callable[..., T], *arguments: object) -> T:
        event_loop = current_token().native_token
        if (limiter := self._thread_limiters.get(event_loop)) is None:
            limiter = self._thread_limiters[event_loop] = anyio.CapacityLimiter(self._pool.max_size)
        return await anyio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=limiter
        )

    def _create_or_check_tables(self) -> None:
        with self._pool.connect_unpooled() as connection:
            db = _begin_transaction(connection, "write")
            db.acquire_lock("schema")
            # Avoid to_regclass: its cache can miss tables created during the wait for the lock.
            table_query = """SELECT 1 FROM pg_tables WHERE tablename = 'agentloop_schema'
                AND schemaname = ANY (current_schemas(false))"""
            if not db.execute(table_query).fetchall():
                create_tables(db)
            check_schema_version(db, "The PostgreSQL store")

    def _attempt_transaction[T](
        self, access: AccessMode, operation: Callable[[Transaction], T], abandoned: Event
    ) -> T:
        try:
            with self._pool.connection(timeout=1) as connection:  # commits on exit
                result = operation(_begin_transaction(connection, access))
                # Check under the locks, so this cannot commit after the caller's next write.
                if abandoned.is_set():
                    connection.rollback()
                return result
        except psycopg.errors.ReadOnlySqlTransaction:
            self._pool.drain()  # after a failover, only new connections reach the new primary
            raise


def _begin_transaction(connection: psycopg.Connection[Any], access: AccessMode) -> Transaction:
    isolation_level = "REPEATABLE READ READ ONLY" if access == "read" else "READ COMMITTED"
    connection.execute(f"BEGIN ISOLATION LEVEL {isolation_level}", prepare=False)
    return _PostgresTransaction(connection)


def _is_transient(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError) and not isinstance(error, PoolClosed)
    return error.sqlstate.startswith(_TRANSIENT_SQLSTATES)


def _describe_error(error: Exception) -> str:
    if isinstance(error, PoolTimeout):
        return "no connection could be made."
    if isinstance(error, psycopg.Error):  # the details of a server's error can quote a row
        return " ".join((error.diag.message_primary or str(error)).split())
    return "the server did not respond."


def build_connection_settings(dsn: str) -> dict[str, Any]:
    settings = _DEFAULT_SETTINGS | _parse_dsn(dsn)
    if "," in settings.get("host", "") and "PGTARGETSESSIONATTRS" not in os.environ:
        settings.setdefault("target_session_attrs", "read-write")  # the first may be a standby
    return settings | {"autocommit": True, "client_encoding": "utf8"}


def _parse_dsn(dsn: str) -> dict[str, Any]:
    """Parse `dsn`. Reject it if the password ends up in another field, which errors may quote."""
    try:
        settings = conninfo_to_dict(dsn.strip())
    except psycopg.Error, UnicodeError:
        settings = {}
    public_settings = {key: str(value) for key, value in settings.items() if "password" not in key}
    address = "".join(public_settings.get(key, "") for key in ("host", "port", "dbname"))
    has_password_in_address = "://" in dsn and "@" in address
    if (
        not settings
        or has_password_in_address
        or any("password=" in value.lower() for value in public_settings.values())
    ):
        raise MisuseError(
            "The DSN is malformed; it is omitted because it may contain a password. Write "
            "postgresql://user:password@host:port/database, with any @, /, % or space in the "
            "password percent-encoded, or key=value pairs."
        )
    return settings
