"""The database file of a SQLite store: creation, integrity checks, checkpoints and errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock
from time import sleep

from agentloop.store import StoreError
from agentloop.stores.database import (
    AccessMode,
    Cursor,
    Transaction,
    check_schema_version,
    create_tables,
)
from agentloop.util.forks import ForkHandler, register_fork_handler

APPLICATION_ID = int.from_bytes(b"aglp")
MAX_INTEGRITY_CHECK_BYTES = 64 << 20
"""A larger file skips `quick_check` on open; corruption is detected when a page is read."""
MAX_WAL_BYTES = 4 << 20
"""A larger write-ahead log is checkpointed into the database file and then reset."""

_CORRUPT_MESSAGE = "is corrupt, so writes to it are disabled. Restore a backup"
_MESSAGES_BY_ERROR_CODE = {
    sqlite3.SQLITE_BUSY: "is locked by another process. End its transaction, or increase `timeout`",
    sqlite3.SQLITE_CORRUPT: _CORRUPT_MESSAGE,
    sqlite3.SQLITE_NOTADB: "is not an agentloop store, or its header is corrupt",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full",
    sqlite3.SQLITE_IOERR: "cannot be read or written. The disk may be full or failing",
    sqlite3.SQLITE_READONLY: "is read-only, or its directory is",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the file and directory permissions",
}


class _SqliteSession(Transaction):
    now_sql = "((julianday('now') - 2440587.5) * 86400)"

    def __init__(self, path: Path) -> None:
        # The busy timeout is short and retried, so that a caller can cancel between attempts.
        self.connection = sqlite3.connect(
            path, timeout=0.05, isolation_level=None, check_same_thread=False
        )

    def execute(self, sql: str, *parameters: object) -> Cursor:
        return self.connection.execute(sql, parameters)

    def enable_full_sync(self) -> None:
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA fullfsync = ON")  # on macOS, fsync does not flush the disk's cache

    def acquire_lock(self, name: str) -> None:
        """Do nothing: a write transaction already locks the whole database."""


class SqliteFile(ForkHandler):
    """A database file that connects on first use, and again after each fork.

    SQLite tracks file locks per process. In a child that inherited a connection, even a new
    connection would assume locks that it does not hold, so none is open during a fork.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._wal_path = f"{os.path.realpath(path)}-wal"
        self._db: _SqliteSession | None = None
        self._connection_lock = RLock()
        self._is_full_sync = True
        self._is_corrupt = self._is_integrity_checked = False
        register_fork_handler(self)

    @contextmanager
    def begin_transaction(self, access: AccessMode) -> Iterator[Transaction]:
        with self._connection_lock:
            yield from self._yield_transaction(access)

    def _yield_transaction(self, access: AccessMode) -> Iterator[Transaction]:
        db = self._db = self._db or self._open_connection()
        if access != "read":
            if self._is_corrupt:
                raise StoreError(f"{self._path} {_CORRUPT_MESSAGE}.")
            if self._is_full_sync != (access == "sync"):
                db.execute(f"PRAGMA synchronous = {'FULL' if access == 'sync' else 'NORMAL'}")
                self._is_full_sync = access == "sync"
        db.execute("BEGIN" if access == "read" else "BEGIN IMMEDIATE")
        try:
            yield db
            db.execute("COMMIT")
        finally:
            db.connection.rollback()
        if access != "read":
            # The write is committed. If the checkpoint fails, the next write retries it.
            with suppress(sqlite3.Error, OSError):
                self._checkpoint_wal(db)

    def _checkpoint_wal(self, db: _SqliteSession) -> None:
        """Checkpoint a log above `MAX_WAL_BYTES` while holding the write lock.

        Before SQLite 3.51.3, a commit during a checkpoint can corrupt the file.
        """
        if os.stat(self._wal_path).st_size > MAX_WAL_BYTES:
            db.execute("BEGIN IMMEDIATE")
            try:
                with closing((checkpointer := _SqliteSession(self._path)).connection):
                    checkpointer.enable_full_sync()
                    checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                db.connection.rollback()

    def close(self) -> None:
        with self._connection_lock:
            if self._db:
                self._db.connection.close()
            self._db, self._is_full_sync = None, True

    def prepare_fork(self) -> None:
        self._connection_lock.acquire()
        self.close()

    def resume_in_parent(self) -> None:
        self._connection_lock.release()

    reset_in_child = resume_in_parent

    def translate_error(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        self._is_corrupt |= _get_error_code(error) == sqlite3.SQLITE_CORRUPT
        message = _MESSAGES_BY_ERROR_CODE.get(_get_error_code(error), "cannot be used")
        return StoreError(f"{self._path} {message} ({error}).")

    def _open_connection(self) -> _SqliteSession:
        self._create_or_verify_file()
        db = _SqliteSession(self._path)
        try:
            db.enable_full_sync()
            self._create_schema_if_empty(db)
            check_schema_version(db, str(self._path))
            self._check_integrity(db)
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            db.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
            db.execute(f"PRAGMA journal_size_limit = {MAX_WAL_BYTES}").fetchall()
        except BaseException as error:
            db.connection.close()
            if is_busy_error(error):
                sleep(0.005)  # the busy timeout does not apply to a change of journal_mode
            raise
        return db

    def _create_or_verify_file(self) -> None:
        """Create the file, or check its `application_id` before SQLite runs crash recovery."""
        path = self._path
        if not path.parent.is_dir():
            raise StoreError(f"The directory {path.parent} does not exist. Create it first.")
        if path.exists() and not path.is_file():
            raise StoreError(f"{path} is not a file. Pass a file path, such as runs.db.")
        if not path.exists() or not path.stat().st_size:
            path.touch(0o600)
            path.chmod(0o600)  # SQLite creates the -wal and -shm files with the same mode
            return
        # Avoid open(): closing its descriptor would release this process's locks on the file.
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as header_reader:
            header_reader.execute("PRAGMA writable_schema = ON")  # tolerate a file that is growing
            if header_reader.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise StoreError(f"{path} is not an agentloop store. Pass another path.")

    def _create_schema_if_empty(self, db: _SqliteSession) -> None:
        # Run before enabling WAL mode, so that the first write puts the ID in the main file.
        if db.execute("PRAGMA application_id").fetchone() == (0,):
            db.execute("BEGIN IMMEDIATE")
            if db.execute("PRAGMA application_id").fetchone() == (0,):
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                create_tables(db)
            db.execute("COMMIT")

    def _check_integrity(self, db: _SqliteSession) -> None:
        if self._is_integrity_checked:
            return
        is_small = self._path.stat().st_size <= MAX_INTEGRITY_CHECK_BYTES
        if is_small and db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise StoreError(f"{self._path} {_CORRUPT_MESSAGE}.")
        self._is_integrity_checked = True


def is_busy_error(error: BaseException) -> bool:
    return _get_error_code(error) == sqlite3.SQLITE_BUSY


def _get_error_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
