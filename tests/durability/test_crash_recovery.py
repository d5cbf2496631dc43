"""SIGKILL around every write to the store and inside every tool, followed by a resume."""

import random
from collections import Counter
from itertools import count

import pytest

from agentloop import NodeResult
from agentloop.events import CallFinished, CallStarted, Compacted, RunStarted, RunStopped
from tests.durability.agents import EffectLog
from tests.durability.processes import receive_message, send_message, spawn_python
from tests.stores.support import create_store

TOOL_CALL_COUNT = 10
# Crash points that leave the same stored state as an adjacent one.
REDUNDANT_CRASH_POINTS = ("before reserve", "after settle")


class CrashTrial:
    """One run of the job, across any number of crashes."""

    def __init__(self, fork_server, location, store, model, directory, run_id):
        self.fork_server, self.store, self.model, self.run_id = fork_server, store, model, run_id
        self.effect_log = EffectLog(directory / run_id)
        self.request = {"location": location, "base_url": model.base_url, "run_id": run_id}
        # The execution count of each tool call or child run at the time that it finished.
        self.counts_at_finish = {}
        self.result = None

    async def run_worker(self, crash_at=None):
        """Return the crash point at which the worker was killed, or `None` if it finished."""
        send_message(
            self.fork_server,
            self.request | {"log_path": str(self.effect_log.path), "crash_at": crash_at},
        )
        response = receive_message(self.fork_server)
        assert "error" not in response, response["error"]
        self.journal = await self.store.load(self.run_id)
        self.check_effects()
        if "result" in response:
            self.result = NodeResult.from_json(response["result"])
            self.crash_points = response["crash_points"]
            self.check_result()
            await self.check_spend()
        return response.get("killed")

    def get_entries(self, entry_type):
        return [entry for entry in self.journal if isinstance(entry, entry_type)]

    def check_effects(self):
        effects = self.effect_log.read_effects()
        effect_counts = Counter(self.effect_log.read_labels())
        labels = {
            (entry.run_id, entry.call_id): entry.arguments.get("label")
            for entry in self.get_entries(CallStarted)
        }
        assert set(effect_counts) <= set(labels.values()), "a tool ran without its intent stored"
        assert all(
            effect_counts[effect["label"]] == 1
            for effect in effects
            if effect["tool"] in ("pay", "publish")
        )
        keys = {(effect["label"], effect["key"]) for effect in effects}
        assert len(keys) == len(effect_counts) == len({key for _, key in keys})

        total_counts = effect_counts + Counter(
            charge.plan_name for charge in self.model.charges[self.run_id]
        )
        finished_names = [
            labels.get((entry.run_id, entry.result.call_id))
            for entry in self.get_entries(CallFinished)
        ]
        finished_names += [entry.output for entry in self.get_entries(RunStopped)]
        for name in filter(None, finished_names):
            count_at_finish = self.counts_at_finish.setdefault(name, total_counts[name])
            assert count_at_finish == total_counts[name], f"{name} ran again"

    def check_result(self):
        result, labels = self.result, self.effect_log.read_labels()
        assert result.unwrap() == "all done"
        assert [child.unwrap() for child in result.children] == ["left", "right"]
        assert len(self.get_entries(RunStarted)) == 3
        assert self.get_entries(Compacted)
        receipts = [receipt for node in (result, *result.children) for receipt in node.receipts]
        receipts = [receipt for receipt in receipts if receipt.tool != "helper"]
        assert len(receipts) == TOOL_CALL_COUNT
        for receipt in receipts:
            if receipt.status == "ok":
                assert receipt.arguments["label"] in labels
            else:
                assert (receipt.status, receipt.tool) in [
                    ("unknown", "pay"),
                    ("unknown", "publish"),
                ]
        self.unknown_labels = [
            receipt.arguments["label"] for receipt in receipts if receipt.status == "unknown"
        ]

    async def check_spend(self):
        tokens = self.model.get_billed_tokens(self.run_id)
        usd = self.model.get_billed_usd(self.run_id)
        usage, balance = self.result.usage, await self.store.balance(self.run_id)
        assert usage.total_tokens >= tokens >= usage.total_tokens - usage.estimated_tokens
        assert usage.cost_usd >= usd
        assert balance.spent["tokens"] >= tokens
        assert balance.spent["usd"] >= usd


@pytest.fixture
async def create_trial(location, model, tmp_path):
    job_numbers = count()

    def create_next_trial():
        return CrashTrial(fork_server, location, store, model, tmp_path, f"job-{next(job_numbers)}")

    with spawn_python("-m", "tests.durability.crash_worker") as fork_server:
        async with create_store(location) as store:
            await create_next_trial().run_worker()  # warms up the fork server
            yield create_next_trial


def select_crash_points(crash_points, location):
    """Return the crash points to test.

    Resuming does not depend on the store, so PostgreSQL uses every fifth occurrence of each.
    """
    stride = 5 if "://" in location else 1
    return [
        (name, occurrence)
        for name, occurrence in crash_points
        if name not in REDUNDANT_CRASH_POINTS and (occurrence - 1) % stride == 0
    ]


async def test_job_recovers_from_one_crash_at_any_point(create_trial, location):
    await (baseline := create_trial()).run_worker()
    assert len(baseline.effect_log.read_effects()) == TOOL_CALL_COUNT
    assert baseline.result.usage.total_tokens == baseline.model.get_billed_tokens(baseline.run_id)
    assert any(entry.summary for entry in baseline.get_entries(Compacted))
    assert "sk-never-stored" not in repr(baseline.journal)

    unreached_points = []
    crash_points = select_crash_points(baseline.crash_points, location)
    for point_name, occurrence in crash_points:
        if not await (trial := create_trial()).run_worker(crash_at=[point_name, occurrence]):
            unreached_points.append(point_name)
            continue
        assert await trial.run_worker() is None
        assert len(trial.unknown_labels) <= 1, (point_name, occurrence)
        if point_name.endswith(("pay", "publish")):
            assert trial.unknown_labels == [point_name]
    # Concurrent children share appends, so the append count varies slightly.
    assert set(unreached_points) <= {"before append", "after append"}
    assert len(unreached_points) <= len(crash_points) // 10


async def test_job_recovers_from_repeated_crashes(create_trial):
    rng = random.Random(7)
    for _ in range(2):
        trial, crash_count = create_trial(), 0
        while await trial.run_worker(crash_at=rng.randint(1, 24)):
            crash_count += 1
            assert crash_count < 200
        assert crash_count > 3
