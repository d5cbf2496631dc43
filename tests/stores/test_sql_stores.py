"""Guarantees of both SQL stores beyond the conformance suite."""

from decimal import Decimal

import anyio
import pytest

from agentloop.errors import MisuseError
from agentloop.store import Hold, StoreError
from agentloop.stores import PostgresStore, SqliteStore
from tests.stores.support import build_entry, create_store, execute_sql


async def test_all_data_persists_after_reopening(location):
    store = create_store(location)
    async with store:
        await store.append("run", 0, [build_entry("a")])
        await store.put_text("run", "key", "text")
        await store.remember("flag")
        await store.reserve(Hold("reservation", "agent", {"usd": Decimal("0.3")}, {"shared": {}}))
    async with store:
        assert await store.load("run") == [build_entry("a")]
        assert await store.get_text("run", "key") == "text"
        assert await store.remembers("flag")
        assert (await store.balance("shared")).held == {"usd": Decimal("0.3")}


async def test_use_outside_the_context_manager_is_rejected(location):
    store = create_store(location)
    with pytest.raises(StoreError, match=r"not open.*async with"):
        await store.load("run")
    async with store:
        with pytest.raises(MisuseError, match="already open"):
            await store.__aenter__()
        assert await store.runs() == []
    with pytest.raises(StoreError, match="not open"):
        await store.append("run", 0, [build_entry("a")])


async def test_concurrent_opens_create_the_tables_once(location):
    async def open_and_append(index):
        async with create_store(location) as store:
            await store.append(str(index), 0, [build_entry(index)])

    async with anyio.create_task_group() as group:
        for index in range(12):
            group.start_soon(open_and_append, index)
    assert execute_sql(location, "SELECT version FROM agentloop_schema") == [(1,)]
    assert execute_sql(location, "SELECT count(*) FROM agentloop_runs") == [(12,)]


async def test_newer_schema_version_is_rejected(location):
    async with create_store(location):
        execute_sql(location, "UPDATE agentloop_schema SET version = 2")
    with pytest.raises(StoreError, match=r"newer agentloop.*version 2.*Upgrade"):
        await create_store(location).__aenter__()


@pytest.mark.parametrize(
    ("mutation_sql", "message"),
    [
        ("UPDATE agentloop_runs SET format = 2 WHERE", r"newer agentloop.*version 2"),
        ("DELETE FROM agentloop_appends WHERE revision = 1 AND", "corrupt from revision 1"),
        ("DELETE FROM agentloop_appends WHERE revision = 2 AND", "corrupt from revision 2"),
        ("UPDATE agentloop_appends SET entries = substr(entries, 2) WHERE", "corrupt from"),
        ("DELETE FROM agentloop_runs WHERE", "corrupt from revision 0"),
    ],
)
async def test_unreadable_journal_is_rejected_without_affecting_other_runs(
    location, mutation_sql, message
):
    async with create_store(location) as store:
        for index in range(3):
            await store.append("bad", index, [build_entry(index)])
        await store.append("good", 0, [build_entry("a")])
        execute_sql(location, f"{mutation_sql} run_id = 'bad'")
        with pytest.raises(StoreError, match=message):
            await store.load("bad")
        assert await store.load("good") == [build_entry("a")]


async def test_failed_write_does_not_affect_concurrent_writes(location):
    async def put_invalid_text():
        with pytest.raises(UnicodeError):
            await store.put_text("run", "key", "x" * 50_000 + "\ud800")

    async with create_store(location) as store:
        await store.put_text("run", "key", "before")
        async with anyio.create_task_group() as group:
            for index in range(40):
                group.start_soon(store.append, str(index), 0, [build_entry(index)])
                group.start_soon(put_invalid_text)
        assert len(await store.runs()) == 40
        assert await store.get_text("run", "key") == "before"


async def test_negative_start_and_limit_are_rejected(location):
    async with create_store(location) as store:
        with pytest.raises(MisuseError, match="start must be at least 0"):
            await store.get_text("run", "key", -1)
        with pytest.raises(MisuseError, match="limit must be at least 0"):
            await store.runs(-1)


@pytest.mark.parametrize(
    ("construct_store", "message"),
    [
        (lambda: SqliteStore(":memory:"), "MemoryStore"),
        (lambda: SqliteStore("sqlite:///runs.db"), "not a URL"),
        (lambda: SqliteStore(None), "path must be a str"),
        (lambda: SqliteStore("runs.db", timeout=float("nan")), "timeout"),
        (lambda: PostgresStore(None), "dsn must be a str"),
        (lambda: PostgresStore("dbname=runs", max_connections=0), "max_connections"),
    ],
)
def test_invalid_constructor_argument_is_named_in_the_error(construct_store, message):
    with pytest.raises(MisuseError, match=message):
        construct_store()
