"""Scenarios that fork with an open store. Each runs in its own process, as a web server does."""

import gc
import os
import signal
import stat
import sys
import threading
import traceback
from contextlib import suppress

import anyio

from agentloop.store import Hold
from agentloop.stores import MemoryStore
from tests.stores.support import build_entry, create_store


def fork_child(function):
    if process_id := os.fork():
        return process_id
    signal.alarm(40)
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_child(process_id):
    assert os.waitpid(process_id, 0)[1] == 0


def list_sockets_and_files():
    inodes = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode) or stat.S_ISREG(status.st_mode):
                inodes.add(status.st_ino)
    return inodes


async def append_entries(store, run_id, revisions):
    for revision in revisions:
        await store.append(run_id, revision, [build_entry(revision, run_id)])
    expected = [build_entry(revision, run_id) for revision in range(revisions.stop)]
    assert list(await store.load(run_id)) == expected


async def count_entries(store):
    async with store:
        return {run.run_id: run.revision for run in await store.runs()}


def share_with_children(store):
    """Children use, enter and close the store, and inherit none of its descriptors."""

    async def use_store(index):
        await append_entries(store, f"child {index}", range(5))
        async with store:
            await append_entries(store, f"child {index}", range(5, 10))
        await store.__aexit__()

    def run_child(index):
        assert list_sockets_and_files() == initial_inodes
        anyio.run(use_store, index, backend=["asyncio", "trio"][index % 2])
        gc.collect()
        assert list_sockets_and_files() == initial_inodes

    initial_inodes = list_sockets_and_files()
    anyio.run(store.__aenter__)
    anyio.run(append_entries, store, "parent", range(1))
    sockets = list_sockets_and_files()
    children = [fork_child(lambda index=index: run_child(index)) for index in range(3)]
    for process_id in children:
        wait_for_child(process_id)
    anyio.run(append_entries, store, "parent", range(1, 10))
    if "://" in sys.argv[2]:
        assert list_sockets_and_files() == sockets, "the parent had to reconnect"
    anyio.run(store.__aexit__)
    expected = dict.fromkeys(["parent", "child 0", "child 1", "child 2"], 10)
    assert anyio.run(count_entries, store) == expected


def outlive_parent_connection(store):
    """With inherited SQLite locks, the parent's close would delete the child's write-ahead log."""

    def run_child():
        anyio.run(append_entries, store, "child", range(3))
        os.write(child_writer, b"1")
        os.read(child_reader, 1)
        anyio.run(append_entries, store, "child", range(3, 6))

    (parent_reader, child_writer), (child_reader, parent_writer) = os.pipe(), os.pipe()
    anyio.run(store.__aenter__)
    anyio.run(append_entries, store, "parent", range(1))
    process_id = fork_child(run_child)
    os.read(parent_reader, 1)
    anyio.run(append_entries, store, "parent", range(1, 2))
    anyio.run(store.__aexit__)
    os.write(parent_writer, b"1")
    wait_for_child(process_id)
    assert anyio.run(count_entries, store) == {"parent": 2, "child": 6}


def fork_during_transactions(store):
    """Other threads are inside the store at each fork. None of their writes is lost or repeated."""

    async def charge_budget(name, reservation_id):
        assert await store.reserve(Hold(reservation_id, "agent", {"tokens": 1}, {name: {}}))
        await store.settle(reservation_id, {"tokens": 1})

    async def charge_until_stopped(index):
        while not is_stopped.is_set():
            await charge_budget("shared", f"thread {index} {charge_counts[index]}")
            charge_counts[index] += 1

    is_durable = not isinstance(store, MemoryStore)
    if is_durable:
        anyio.run(store.__aenter__)
    is_stopped, charge_counts = threading.Event(), [0, 0]
    anyio.run(charge_budget, "shared", "first")
    threads = [
        threading.Thread(target=anyio.run, args=(charge_until_stopped, index), daemon=True)
        for index in range(2)
    ]
    for thread in threads:
        thread.start()
    for index in range(10):
        wait_for_child(fork_child(lambda i=index: anyio.run(charge_budget, "shared", f"child {i}")))
    is_stopped.set()
    for thread in threads:
        thread.join()
    balance = anyio.run(store.balance, "shared")
    assert balance.spent == {"tokens": 1 + sum(charge_counts) + 10 * is_durable}
    assert balance.held == {}


if __name__ == "__main__":
    signal.alarm(60)
    scenario, location = sys.argv[1:]
    globals()[scenario](MemoryStore() if location == "memory" else create_store(location))
