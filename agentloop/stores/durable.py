"""`SqliteStore` and `PostgresStore`, which share one implementation over a `Database`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from traceback import clear_frames
from typing import Self

from agentloop.errors import MisuseError
from agentloop.events import Entry
from agentloop.store import Balance, Hold, RunInfo, Store
from agentloop.stores import flags, journals, shared_budgets, texts
from agentloop.stores.database import AccessMode, Database, Transaction
from agentloop.stores.lifecycle import DatabaseLifecycle
from agentloop.util.validation import check_type, is_finite_number
from agentloop.values.budget import Spend
lazy from agentloop.stores.postgres import PostgresDatabase, build_connection_settings
lazy from agentloop.stores.sqlite import SqliteDatabase, resolve_path


class _SqlStore(Store):
    def __init__(self, create_database: Callable[[], Database]) -> None:
        self._lifecycle = DatabaseLifecycle(type(self).__name__, create_database)

    async def __aenter__(self) -> Self:
        await self._lifecycle.enter_store()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._lifecycle.exit_store()

    async def _run_transaction[T](
        self, access: AccessMode, operation: Callable[[Transaction], T]
    ) -> T:
        return await self._lifecycle.get_database().run_transaction(access, operation)

    async def load(self, run_id: str) -> Sequence[Entry]:
        return await self._run_transaction("read", lambda db: journals.load_entries(db, run_id))

    async def append(
        self, run_id: str, revision: int, entries: Sequence[Entry], *, sync: bool = False
    ) -> None:
        access: AccessMode = "sync" if sync else "write"
        snapshot = tuple(entries)  # a cancelled caller may mutate `entries` during the write
        await self._run_transaction(
            access, lambda db: journals.append_entries(db, run_id, revision, snapshot)
        )

    async def runs(self, limit: int | None = None) -> Sequence[RunInfo]:
        _check_non_negative(limit=limit)
        return await self._run_transaction("read", lambda db: journals.list_runs(db, limit))

    async def delete(self, run_id: str) -> bool:
        # Collect over all attempts: the retry of an unacknowledged commit finds no rows.
        deleted: list[bool] = []

        def delete_rows(db: Transaction) -> None:
            deleted.extend((journals.delete_journal(db, run_id), texts.delete_texts(db, run_id)))

        await self._run_transaction("write", delete_rows)
        return any(deleted)

    async def put_text(self, run_id: str, key: str, text: str) -> None:
        await self._run_transaction("write", lambda db: texts.put_text(db, run_id, key, text))

    async def get_text(
        self, run_id: str, key: str, start: int = 0, length: int | None = None
    ) -> str | None:
        _check_non_negative(start=start, length=length)
        return await self._run_transaction(
            "read", lambda db: texts.get_text(db, run_id, key, start, length)
        )

    async def remember(self, key: str) -> bool:
        setter_id = os.urandom(8).hex()
        return await self._run_transaction("write", lambda db: flags.set_flag(db, key, setter_id))

    async def remembers(self, key: str) -> bool:
        setter_id = await self._run_transaction("read", lambda db: flags.get_setter_id(db, key))
        return setter_id is not None

    async def balance(self, name: str) -> Balance:
        return await self._run_transaction("read", lambda db: shared_budgets.get_balance(db, name))

    async def reserve(self, hold: Hold) -> bool:
        return await self._run_transaction(
            "write", lambda db: shared_budgets.add_reservation(db, hold)
        )

    async def renew(self, hold_id: str) -> None:
        await self._run_transaction(
            "write", lambda db: shared_budgets.renew_reservation(db, hold_id)
        )

    async def settle(self, hold_id: str, spend: Spend) -> None:
        await self._run_transaction(
            "write", lambda db: shared_budgets.settle_reservation(db, hold_id, spend)
        )


class SqliteStore(_SqlStore):
    """Stores runs in one file, which processes on the same machine can share.

    A write waits up to `timeout` seconds for a file that another process has locked.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 30.0) -> None:
        check_type("path", path, str | os.PathLike)
        super().__init__(
            partial(SqliteDatabase, resolve_path(os.fspath(path)), _validate_timeout(timeout))
        )


class PostgresStore(_SqlStore):
    """Stores runs in PostgreSQL, for workers on any number of machines.

    `dsn` is a `postgresql://` URL or `key=value` pairs. A call is retried for `timeout` seconds
    while the server is unavailable.
    """

    def __init__(self, dsn: str, *, timeout: float = 30.0, max_connections: int = 8) -> None:
        try:
            super().__init__(
                _build_postgres_factory(dsn, _validate_timeout(timeout), max_connections)
            )
        except Exception as error:
            del dsn  # error reporters print each frame's locals, and `dsn` has the password
            clear_frames(error.__traceback__)
            raise


def _build_postgres_factory(
    dsn: str, timeout: float, max_connections: int
) -> Callable[[], Database]:
    try:
        database_class = PostgresDatabase  # resolves the lazy import, which needs psycopg
    except ImportError as error:
        raise ImportError(
            f"PostgresStore needs the postgres extra ({error}). "
            'In a checkout of agentloop, run: pip install ".[postgres]"'
        ) from error
    check_type("dsn", dsn, str)
    if type(max_connections) is not int or max_connections < 1:
        raise MisuseError(f"max_connections must be 1 or more, not {max_connections!r}.")
    return partial(database_class, build_connection_settings(dsn), timeout, max_connections)


def _validate_timeout(timeout: float) -> float:
    if not (is_finite_number(timeout) and timeout > 0):
        raise MisuseError(f"timeout must be a finite number of seconds above 0, not {timeout!r}.")
    return float(timeout)


def _check_non_negative(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and value < 0:
            raise MisuseError(f"{name} must be at least 0, not {value}.")
