import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from agentloop.store import Conflict
from agentloop.stores import MemoryStore
from agentloop.testing.store_conformance import CHECKS
from tests.stores.support import create_store


@pytest.mark.parametrize("check", CHECKS)
async def test_memory_store_passes_check(check):
    await check(MemoryStore())


@pytest.mark.parametrize("check", CHECKS)
async def test_sql_store_passes_check(check, location):
    async with create_store(location) as store:
        await check(store)


class ConflictIgnoringStore(MemoryStore):
    async def append(self, run_id, revision, entries, *, sync=False):
        with suppress(Conflict):
            await super().append(run_id, revision, entries)


class NonAtomicReserveStore(MemoryStore):
    async def reserve(self, reservation):
        is_within_limits = reservation.fits(
            {name: await self.balance(name) for name in reservation.limits}
        )
        await anyio.lowlevel.checkpoint()
        unlimited = replace(reservation, limits={name: {} for name in reservation.limits})
        return is_within_limits and await super().reserve(unlimited)


class RoundingStore(MemoryStore):
    async def settle(self, reservation_id, spend):
        await super().settle(
            reservation_id, {key: round(amount, 12) for key, amount in spend.items()}
        )


class ByteIndexedStore(MemoryStore):
    async def put_text(self, run_id, key, text):
        await super().put_text(run_id, key, text.encode().decode("latin-1"))


class NonExpiringLeaseStore(MemoryStore):
    async def reserve(self, reservation):
        return await super().reserve(replace(reservation, lease=1e9))


@pytest.mark.parametrize(
    ("store_class", "check_name"),
    [
        (ConflictIgnoringStore, "check_concurrent_appends_have_one_winner"),
        (NonAtomicReserveStore, "check_concurrent_reservations_respect_limit"),
        (RoundingStore, "check_usd_is_exact_and_tracked_by_agent"),
        (ByteIndexedStore, "check_text_ranges_count_characters"),
        (NonExpiringLeaseStore, "check_expired_reservation_counts_as_spent"),
    ],
)
async def test_conformance_check_detects_faulty_store(store_class, check_name):
    (check,) = [check for check in CHECKS if check.__name__ == check_name]
    with pytest.raises(AssertionError, match="expected"):
        await check(store_class())


def test_import_requires_neither_pytest_nor_psycopg():
    script = """
import sys
sys.modules.update(pytest=None, psycopg=None)
import agentloop.testing.store_conformance
from agentloop.stores import MemoryStore, PostgresStore, SqliteStore
SqliteStore("never-opened.db")
try:
    PostgresStore("dbname=runs")
except ImportError as error:
    print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[postgres]"' in process.stdout, process.stderr
