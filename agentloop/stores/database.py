"""The database protocols that the SQL stores use, and their schema."""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any, Literal, Protocol

from agentloop.store import StoreError

SCHEMA_VERSION = 1
"""The version of the tables. Journal entries are versioned separately, by `events.FORMAT`."""

type AccessMode = Literal["read", "write", "sync"]
"""`sync` is a write that must survive power loss."""

_SCHEMA_STATEMENTS = (
    "CREATE TABLE agentloop_schema (version INTEGER NOT NULL)",
    f"INSERT INTO agentloop_schema VALUES ({SCHEMA_VERSION})",
    """CREATE TABLE agentloop_runs (
        run_id TEXT PRIMARY KEY, format INTEGER NOT NULL, revision BIGINT NOT NULL,
        updated DOUBLE PRECISION NOT NULL, name TEXT, status TEXT, usage TEXT)""",
    """CREATE TABLE agentloop_appends (
        run_id TEXT NOT NULL, revision BIGINT NOT NULL, checksum BIGINT NOT NULL,
        entries BYTEA NOT NULL, PRIMARY KEY (run_id, revision))""",
    """CREATE TABLE agentloop_texts (
        run_id TEXT NOT NULL, digest TEXT NOT NULL, part BIGINT NOT NULL,
        content BYTEA NOT NULL, PRIMARY KEY (run_id, digest, part))""",
    "CREATE TABLE agentloop_marks (digest TEXT PRIMARY KEY, setter TEXT NOT NULL)",
    "CREATE TABLE agentloop_budgets (name TEXT PRIMARY KEY, totals TEXT NOT NULL)",
    """CREATE TABLE agentloop_holds (
        id TEXT NOT NULL, budget TEXT NOT NULL, agent TEXT NOT NULL, amount TEXT NOT NULL,
        lease DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (id, budget))""",
    "CREATE INDEX agentloop_holds_by_expiry ON agentloop_holds (budget, expires)",
)


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Transaction(Protocol):
    """A read uses one snapshot. A write may see concurrent commits, except under its locks."""

    now_sql: str
    """An SQL expression for the database's clock, in seconds since the epoch."""

    def execute(self, sql: str, *parameters: object) -> Cursor:
        """Execute `sql`, which has a `?` placeholder for each of `parameters`."""

    def acquire_lock(self, name: str) -> None:
        """Acquire the exclusive lock `name` until the transaction ends."""


class Database(Protocol):
    """The connections and threads of one process. Any thread or event loop may call it."""

    async def prepare_schema(self) -> None:
        """Create the tables, or check their version."""

    def close(self) -> None:
        """Close the connections, and block until the threads have ended. This is idempotent."""

    async def run_transaction[T](
        self, access: AccessMode, operation: Callable[[Transaction], T]
    ) -> T:
        """Call `operation` in a transaction, in a worker thread.

        `operation` may be retried, even after a commit whose acknowledgment was lost. If it raises
        `Conflict`, it must not have written. If the caller is cancelled, the transaction commits
        before the caller's next write to the same rows, or never.
        """


def create_tables(db: Transaction) -> None:
    for statement in _SCHEMA_STATEMENTS:
        db.execute(statement)


def check_schema_version(db: Transaction, store_description: str) -> None:
    (version,) = db.execute("SELECT max(version) FROM agentloop_schema").fetchone()
    if not isinstance(version, int):
        raise StoreError(f"{store_description} is corrupt: agentloop_schema has no version.")
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"{store_description} was created by a newer agentloop: its schema is version "
            f"{version}, and this release supports up to {SCHEMA_VERSION}. Upgrade agentloop."
        )


def hash_key(key: str) -> str:
    """Return a fixed-length digest of `key`, which may exceed the size limit of an index entry."""
    return sha256(key.encode()).hexdigest()
