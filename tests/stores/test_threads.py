"""One store, shared by several threads and event loops."""

import asyncio
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import anyio
import pytest

from agentloop import AgentLoop, Budget, NodeInput, NodeSpec, SharedBudget
from agentloop.store import Conflict, Hold, StoreError
from agentloop.stores import MemoryStore, SqliteStore
from agentloop.testing import ScriptedProvider
from tests.stores.support import build_entry, create_store, create_store_location, lock_sqlite_file

BACKENDS = ["asyncio", "trio", "asyncio", "trio"]
RESERVATION = Hold("reservation", "agent", {"tokens": 1}, {"shared": {"tokens": 50}})


@contextmanager
def open_store(store):
    """Enter `store` in one event loop, and exit it in another."""
    anyio.run(store.__aenter__)
    try:
        yield store
    finally:
        anyio.run(store.__aexit__, backend="trio")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request):
    with (
        nullcontext(MemoryStore())
        if request.param == "memory"
        else open_store(create_store(create_store_location(request.param, request), timeout=20))
    ) as store:
        yield store


def run_in_threads(function):
    """Run `function(thread_index)` on all of `BACKENDS` at once, with frequent thread switches."""
    barrier, switch_interval = threading.Barrier(len(BACKENDS)), sys.getswitchinterval()

    async def start_together(index):
        barrier.wait(30)
        with anyio.fail_after(60):
            return await function(index)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(BACKENDS)) as executor:
            futures = [
                executor.submit(anyio.run, start_together, index, backend=backend)
                for index, backend in enumerate(BACKENDS)
            ]
        return [future.result() for future in futures]
    finally:
        sys.setswitchinterval(switch_interval)


def list_resources():
    gc.collect()
    threads = {t for t in threading.enumerate() if t.name.startswith(("agentloop", "pool-"))}
    return threads | set(os.listdir("/dev/fd"))


def test_consecutive_event_loops_share_the_store(store):
    for revision, backend in enumerate(BACKENDS):
        anyio.run(store.append, "run", revision, [build_entry(revision)], backend=backend)
    assert list(anyio.run(store.load, "run")) == [build_entry(index) for index in range(4)]


def test_each_contended_write_has_one_winner(store):
    async def count_successful_writes(index):
        async def reserve(number):
            if await store.reserve(replace(RESERVATION, id=f"{index} {number}")):
                await store.settle(f"{index} {number}", {"tokens": 1})

        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(reserve, number)
        flag_count = append_count = 0
        for revision in range(20):
            flag_count += await store.remember(str(revision))
            with suppress(Conflict):
                await store.append("run", revision, [build_entry(index)])
                append_count += 1
        return flag_count, append_count

    assert [
        sum(counts) for counts in zip(*run_in_threads(count_successful_writes), strict=True)
    ] == [20, 20]
    balance = anyio.run(store.balance, "shared")
    assert (balance.spent, balance.held) == ({"tokens": 50}, {})
    assert len(anyio.run(store.load, "run")) == 20


def test_memory_store_never_exceeds_a_limit_between_check_and_reservation():
    class PreemptedHold(Hold):
        def fits(self, balances):
            is_within_limits = super().fits(balances)
            threading.Event().wait(0.02)
            return is_within_limits

    async def reserve(index):
        return await store.reserve(
            PreemptedHold(str(index), "a", {"tokens": 30}, RESERVATION.limits)
        )

    store = MemoryStore()
    assert sum(run_in_threads(reserve)) == 1


@pytest.mark.parametrize("backends", [("asyncio", "trio"), ("trio", "asyncio"), ("trio", "trio")])
def test_memory_store_lease_has_the_same_expiry_in_every_event_loop(backends):
    async def get_balance_later():
        await anyio.sleep(0.05)
        return await store.balance("shared")

    store = MemoryStore()
    short_reservation = replace(RESERVATION, id="short", amount={"tokens": 7}, lease=0.001)
    for reservation in (RESERVATION, short_reservation):
        assert anyio.run(store.reserve, reservation, backend=backends[0])
    balance = anyio.run(get_balance_later, backend=backends[1])
    assert (balance.spent, balance.held) == ({"tokens": 7}, {"tokens": 1})


def run_echo_nodes(store):
    loop = AgentLoop(ScriptedProvider(lambda request: request.messages[-1].text), store=store)
    spec, budgets = NodeSpec("echo"), [SharedBudget("shared", Budget(tokens=10**6))]

    async def run_nodes(index):
        prompts = [f"prompt {index} {number}" for number in range(8)]
        results = [
            await loop.run_node(NodeInput(spec, p, shared_budgets=budgets if store else ()))
            for p in prompts
        ]
        assert [result.output for result in results] == prompts
        return sum(result.usage.output_tokens for result in results)

    return loop, sum(run_in_threads(run_nodes))


def test_one_agent_loop_charges_a_shared_budget_from_several_threads(store):
    _, output_tokens = run_echo_nodes(store)
    balance = anyio.run(store.balance, "shared")
    assert (balance.spent["output_tokens"], balance.held) == (output_tokens, {})
    assert [run.status for run in anyio.run(store.runs)] == ["completed"] * 32


def test_default_store_keeps_no_run_of_any_thread():
    loop, _ = run_echo_nodes(None)
    assert anyio.run(loop.store.runs) == []


def test_each_thread_can_enter_the_store_and_the_last_exit_releases_everything(location):
    async def append_entries(index):
        for revision in range(5):
            async with store:
                await store.append(str(index), revision, [build_entry(revision)])

    store, resources = create_store(location), list_resources()
    run_in_threads(append_entries)
    assert list_resources() <= resources
    with pytest.raises(StoreError, match="not open"):
        anyio.run(store.runs)
    with open_store(store):
        assert [run.revision for run in anyio.run(store.runs)] == [5] * 4


def test_finished_event_loops_leave_no_resources(location):
    with open_store(
        create_store(location, max_connections=1) if "://" in location else create_store(location)
    ) as store:
        anyio.run(store.runs)
        resource_count = len(list_resources())
        for backend in BACKENDS * 5:
            anyio.run(store.runs, backend=backend)
        assert len(list_resources()) <= resource_count


def test_closing_fails_the_calls_of_other_threads_instead_of_hanging(location):
    async def read_until_closed(index):
        if index == 0:
            await store.runs()
            return await store.__aexit__()
        with pytest.raises(StoreError, match=r"not open|closed"):
            while True:
                await store.runs()

    with open_store(create_store(location)) as store:
        run_in_threads(read_until_closed)


def test_stopped_event_loop_does_not_block_the_others(path):
    with open_store(SqliteStore(path)) as store, asyncio.Runner() as runner:
        with lock_sqlite_file(path):
            task = runner.get_loop().create_task(store.remember("first"))
            runner.run(asyncio.sleep(0))
        assert anyio.run(store.remember, "second", backend="trio")
        assert not task.done()
        assert runner.get_loop().run_until_complete(task)


def test_task_cancellation_during_exit_still_closes_the_store(location):
    async def cancel_during_exit():
        async with create_store(location):
            asyncio.current_task().cancel()

    resources = list_resources()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_during_exit())
    assert list_resources() <= resources
