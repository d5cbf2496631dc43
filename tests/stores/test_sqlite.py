import shutil
import sqlite3
import stat
from contextlib import closing

import anyio
import pytest

from agentloop.store import StoreError
from agentloop.stores import SqliteStore, sqlite_file
from tests.stores.support import build_entry, execute_sql, limit_file_size, lock_sqlite_file


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


async def assert_rejected_and_unchanged(path, message):
    original_files = read_directory(path.parent)
    with pytest.raises(StoreError, match=message) as raised:
        await SqliteStore(path).__aenter__()
    assert str(path) in str(raised.value)
    assert read_directory(path.parent) == original_files


async def populate_store(path):
    async with SqliteStore(path) as store:
        for index in range(50):
            await store.append("run", index, [build_entry(f"<{index}>" * 300)])


def corrupt_page_containing(path, marker):
    data = bytearray(path.read_bytes())
    page_offset = data.index(marker) // 4096 * 4096
    data[page_offset : page_offset + 4096] = b"\xff" * 4096
    path.write_bytes(data)


@pytest.fixture
def statements(monkeypatch):
    executed, connect = [], sqlite3.connect

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(executed.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    return executed


@pytest.mark.parametrize("exists", [False, True])
async def test_only_the_owner_can_read_the_files(path, exists):
    if exists:
        path.touch(0o644)
    async with SqliteStore(path) as store:
        await store.append("run", 0, [build_entry("secret")])
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm"], 0o600)
    assert list(path.parent.iterdir()) == [path]


async def test_path_expands_home_and_keeps_special_characters(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for revision in range(2):
        async with SqliteStore("~/my runs?#%20é.db") as store:
            await store.append("run", revision, [build_entry(revision)])
    assert list(read_directory(tmp_path)) == ["my runs?#%20é.db"]


async def test_missing_parent_or_directory_path_is_rejected(tmp_path):
    with pytest.raises(StoreError, match=r"directory .*missing does not exist"):
        await SqliteStore(tmp_path / "missing" / "runs.db").__aenter__()
    with pytest.raises(StoreError, match="is not a file"):
        await SqliteStore(tmp_path).__aenter__()


@pytest.mark.parametrize(
    "data", [b"\n", b"my notes\n", b'{"runs": []}' * 999, bytes(8192)], ids=len
)
async def test_non_sqlite_file_is_rejected_unchanged(path, data):
    path.write_bytes(data)
    await assert_rejected_and_unchanged(path, "not an agentloop store")


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
async def test_crashed_foreign_database_is_rejected_without_recovery(tmp_path, mode):
    (source_directory := tmp_path / "live").mkdir()
    with closing(sqlite3.connect(source_directory / "app.db", isolation_level=None)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE users (name)")
        connection.executescript(
            "PRAGMA cache_size = 1; BEGIN; INSERT INTO users VALUES (zeroblob(1e6))"
        )
        shutil.copytree(source_directory, tmp_path / "crashed")
    await assert_rejected_and_unchanged(tmp_path / "crashed" / "app.db", "not an agentloop store")


async def test_truncated_file_is_rejected_unchanged(path):
    await populate_store(path)
    path.write_bytes(path.read_bytes()[:-10_000])
    await assert_rejected_and_unchanged(path, "is corrupt")


async def test_file_with_corrupt_page_is_rejected_unchanged(path):
    await populate_store(path)
    corrupt_page_containing(path, b"<25><25>")
    await assert_rejected_and_unchanged(path, "is corrupt")


async def test_corruption_in_a_large_file_disables_writes_once_detected(path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "MAX_INTEGRITY_CHECK_BYTES", 0)
    await populate_store(path)
    corrupt_page_containing(path, b"<25><25>")
    original_files = read_directory(path.parent)
    async with SqliteStore(path) as store:
        with pytest.raises(StoreError, match="is corrupt"):
            await store.load("run")
        with pytest.raises(StoreError, match="is corrupt"):
            await store.append("other", 0, [build_entry("a")])
    assert read_directory(path.parent) == original_files


async def test_waiting_for_a_lock_does_not_block_the_event_loop(path):
    async with SqliteStore(path) as store, anyio.create_task_group() as group:
        with lock_sqlite_file(path):
            assert await store.runs() == []
            group.start_soon(store.append, "run", 0, [build_entry("a")])
            await anyio.sleep(0.2)
            assert execute_sql(path, "SELECT * FROM agentloop_runs") == []
    assert execute_sql(path, "SELECT run_id FROM agentloop_runs") == [("run",)]


async def test_lock_timeout_is_reported(path):
    async with SqliteStore(path, timeout=0.1) as store:
        with lock_sqlite_file(path), pytest.raises(StoreError, match="locked by another process"):
            await store.append("run", 0, [build_entry("a")])
        await store.append("run", 0, [build_entry("b")])


async def test_cancelled_write_neither_commits_nor_delays_closing(path):
    await populate_store(path)
    with lock_sqlite_file(path):
        async with SqliteStore(path, timeout=600) as store:
            with anyio.move_on_after(0.1):
                await store.delete("run")
    assert execute_sql(path, "SELECT revision FROM agentloop_runs") == [(50,)]


async def test_full_disk_loses_no_acknowledged_write_and_later_writes_succeed(path):
    acknowledged = []
    async with SqliteStore(path) as store:
        with limit_file_size(2_000_000), pytest.raises(StoreError, match=r"disk .*full"):
            for index in range(100):
                await store.append("run", index, [entry := build_entry(str(index) * 50_000)])
                acknowledged.append(entry)
        assert acknowledged
        assert await store.load("run") == acknowledged
        await store.append("run", len(acknowledged), [build_entry("more")])
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_concurrent_appends_share_commits(path, statements):
    async with SqliteStore(path) as store, anyio.create_task_group() as group:
        for index in range(500):
            group.start_soon(store.append, str(index), 0, [build_entry(index)])
    assert execute_sql(path, "SELECT count(*) FROM agentloop_appends") == [(500,)]
    assert statements.count("COMMIT") < 20


async def test_sync_append_is_flushed_to_disk(path, statements):
    async with SqliteStore(path) as store:
        for revision, sync in enumerate([True, False, False, True, True, False]):
            await store.append("run", revision, [build_entry(revision)], sync=sync)
            setting = [sql for sql in statements if "synchronous" in sql][-1]
            assert setting.endswith("FULL" if sync else "NORMAL")


async def test_wal_stays_bounded_and_is_checkpointed_under_the_write_lock(path, statements):
    async with SqliteStore(path) as store:
        for index in range(30):
            await store.append("run", index, [build_entry("x" * (1 << 19))])
        assert path.with_name(f"{path.name}-wal").stat().st_size < sqlite_file.MAX_WAL_BYTES * 1.5
        assert len(await store.load("run")) == 30
    assert "PRAGMA wal_autocheckpoint = 0" in statements
    lock_statements = [
        sql for sql in statements if sql.startswith(("BEGIN", "COMMIT", "ROLL", "PRAGMA wal_check"))
    ]
    adjacent_statements = {
        (lock_statements[index - 1], lock_statements[index + 1])
        for index, sql in enumerate(lock_statements)
        if "checkpoint" in sql
    }
    assert adjacent_statements == {("BEGIN IMMEDIATE", "ROLLBACK")}
