from contextlib import asynccontextmanager, suppress

import anyio
import psycopg
import pytest
from anyio.abc import SocketAttribute

from agentloop.errors import MisuseError
from agentloop.store import Hold, StoreError
from agentloop.stores import PostgresStore
from tests.services import find_free_port, find_postgres, serve_postgres
from tests.stores.support import build_entry, execute_sql
from tests.tracebacks import format_traceback_with_locals

RESERVATION = Hold("reservation", "agent", {"tokens": 60}, {"shared": {"tokens": 100}})


@pytest.fixture
def anyio_backend():
    return "asyncio"


class DisconnectingProxy:
    """A proxy that drops the connection at the next COMMIT, before or after forwarding it."""

    def __init__(self, port):
        self.port, self.disconnect_phase, self.disconnect_count = port, None, 0

    async def relay_connection(self, client):
        async def forward_data(source, sink):
            nonlocal active_phase
            with suppress(anyio.BrokenResourceError):
                async for data in source:
                    if source is client and b"COMMIT\0" in data and self.disconnect_phase:
                        active_phase, self.disconnect_phase, self.disconnect_count = (
                            self.disconnect_phase,
                            None,
                            self.disconnect_count + 1,
                        )
                    if active_phase == ("before" if source is client else "after"):
                        break
                    await sink.send(data)
            group.cancel_scope.cancel()

        active_phase = None
        server = await anyio.connect_tcp("127.0.0.1", self.port)
        async with client, server, anyio.create_task_group() as group:
            group.start_soon(forward_data, client, server)
            group.start_soon(forward_data, server, client)


@asynccontextmanager
async def open_proxied_store(proxy, dsn):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(SocketAttribute.local_port)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, proxy.relay_connection)
        async with PostgresStore(dsn.replace(f":{proxy.port}/", f":{port}/")) as store:
            yield store
        group.cancel_scope.cancel()


@pytest.mark.parametrize("phase", ["before", "after"])
async def test_write_applies_once_if_the_connection_drops_at_commit(postgres, dsn, phase):
    async def disconnect_during(operation):
        proxy.disconnect_phase = phase
        return await operation

    async with open_proxied_store(proxy := DisconnectingProxy(postgres.port), dsn) as store:
        await disconnect_during(store.append("run", 0, [build_entry("a"), build_entry("b")]))
        await disconnect_during(store.append("run", 2, [build_entry("c")], sync=True))
        assert await disconnect_during(store.load("run")) == [
            build_entry("a"),
            build_entry("b"),
            build_entry("c"),
        ]
        await disconnect_during(store.put_text("run", "key", "text"))
        assert await store.get_text("run", "key") == "text"
        assert await disconnect_during(store.remember("flag"))
        assert await disconnect_during(store.reserve(RESERVATION))
        assert (await store.balance("shared")).held == {"tokens": 60}
        await disconnect_during(store.settle("reservation", {"tokens": 7}))
        assert (await store.balance("shared")).spent == {"tokens": 7}
        assert await disconnect_during(store.delete("run"))
        assert await store.runs() == []
    assert proxy.disconnect_count == 8


async def test_appends_continue_across_a_server_restart(postgres, dsn):
    written, restarted = {}, False

    async def append_until_restarted(run_id):
        entries = written[run_id] = []
        for is_last_append in iter(lambda: restarted, None):
            await store.append(run_id, len(entries), [entry := build_entry(len(entries))])
            entries.append(entry)
            if is_last_append:
                return

    async with PostgresStore(dsn) as store:
        async with anyio.create_task_group() as group:
            for index in range(10):
                group.start_soon(append_until_restarted, str(index))
            await anyio.sleep(0.2)
            await anyio.to_thread.run_sync(postgres.restart)
            restarted = True
        assert {run_id: await store.load(run_id) for run_id in written} == written


async def test_unavailable_server_times_out_and_is_reconnected_later(postgres, dsn):
    async with PostgresStore(dsn, timeout=2) as store:
        await store.append("run", 0, [build_entry("a")])
        with postgres.stop_temporarily(), pytest.raises(StoreError, match="unavailable for 2 s"):
            await store.append("run", 1, [build_entry("lost")])
        await store.append("run", 1, [build_entry("b")])
        assert await store.load("run") == [build_entry("a"), build_entry("b")]


def set_read_only(dsn, is_read_only):
    """Set the default of new sessions in the database of `dsn`. Open sessions keep theirs."""
    server_dsn, _, database = dsn.rpartition("/")
    execute_sql(
        f"{server_dsn}/template1",
        f"ALTER DATABASE {database} SET default_transaction_read_only = {is_read_only}",
    )


async def test_read_only_connections_are_replaced_when_writes_are_allowed_again(postgres):
    async with PostgresStore(dsn := postgres.create_database(), timeout=2) as store:
        set_read_only(dsn, True)
        async with anyio.create_task_group() as group:
            for _ in range(40):
                group.start_soon(store.runs)
        with pytest.raises(StoreError, match=r"unavailable for 2 s.*read-only transaction"):
            await store.append("run", 0, [build_entry("rejected")])
        assert await store.runs() == []
        set_read_only(dsn, False)
        await store.append("run", 0, [build_entry("a")])
        assert await store.load("run") == [build_entry("a")]


async def test_dsn_with_several_hosts_selects_the_writable_one(postgres):
    with serve_postgres(find_postgres()) as standby:
        set_read_only(standby.dsn, True)
        primary_dsn = postgres.create_database()
        database = primary_dsn.rpartition("/")[2]
        with psycopg.connect(standby.dsn.removesuffix("postgres") + "template1") as connection:
            connection.execute(f"ALTER DATABASE postgres RENAME TO {database}")
        dsn = primary_dsn.replace("@", f"@127.0.0.1:{standby.port},")
        async with PostgresStore(dsn) as store:
            await store.append("run", 0, [build_entry("a")])
    assert execute_sql(primary_dsn, "SELECT run_id FROM agentloop_runs") == [("run",)]


async def test_cancelled_write_is_not_committed_later(dsn):
    async with PostgresStore(dsn, max_connections=1) as store:
        with psycopg.connect(dsn) as connection:
            connection.execute("LOCK agentloop_holds")
            with anyio.move_on_after(0.2):
                await store.reserve(RESERVATION)
        assert (await store.balance("shared")).held == {}


async def test_store_overrides_server_durability_and_isolation_settings(dsn):
    overridden_dsn = (
        f"{dsn}%20-csynchronous_commit%3Doff%20-cdefault_transaction_isolation%3Dserializable"
    )
    settings_sql = (
        "current_setting('synchronous_commit') || current_setting('transaction_isolation')"
    )
    async with PostgresStore(overridden_dsn) as store:
        execute_sql(dsn, f"ALTER TABLE agentloop_runs ADD settings TEXT DEFAULT {settings_sql}")
        await store.append("run", 0, [build_entry("a")])
    assert execute_sql(dsn, "SELECT settings FROM agentloop_runs") == [("onread committed",)]


async def test_role_needs_no_create_privilege_once_the_tables_exist(postgres):
    dsn = postgres.create_database()
    execute_sql(dsn, "CREATE ROLE worker LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    worker_store = PostgresStore(dsn.replace("//postgres@", "//worker@"))
    with pytest.raises(StoreError, match="permission denied for schema"):
        await worker_store.__aenter__()
    async with PostgresStore(dsn):
        execute_sql(dsn, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO worker")
    async with worker_store:
        assert await worker_store.runs() == []
        with pytest.raises(StoreError, match="permission denied for table"):
            await worker_store.append("run", 0, [build_entry("a")])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("postgresql://postgres:hunter2@127.0.0.1:{closed_port}/db", "Connection refused"),
        ("postgresql://nobody:hunter2@127.0.0.1:{port}/postgres", '"nobody" does not exist'),
        ("host=127.0.0.1 port={port} user=postgres password=hunter2 dbname=no", '"no" does not'),
    ],
)
async def test_connection_error_names_its_cause_and_omits_the_password(postgres, template, message):
    store = PostgresStore(template.format(port=postgres.port, closed_port=find_free_port()))
    with pytest.raises(StoreError, match=message) as raised:
        await store.__aenter__()
    assert "hunter2" not in format_traceback_with_locals(raised.value) + repr(store)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://me:p@hunter2@127.0.0.1/db",
        "postgresql://me:p/hunter2@127.0.0.1/db",
        "postgresql://me:%hunter2@127.0.0.1/db",
        "postgresql+psycopg://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=my hunter2",
        "host=127.0.0.1 user= password=hunter2",
        "host=127.0.0.1;password=hunter2",
        "Host=127.0.0.1;Password=hunter2",
        "host=127.0.0.1;Password=hunter2",
        "",
    ],
)
def test_malformed_dsn_is_omitted_from_the_error(dsn):
    with pytest.raises(MisuseError, match="DSN is malformed") as raised:
        PostgresStore(dsn)
    assert "hunter2" not in format_traceback_with_locals(raised.value)
