"""Several workers on one store, and a store that fails during a run."""

import json
from collections import Counter
from contextlib import ExitStack

import anyio
import pytest

from agentloop import AgentLoop, NodeInput
from agentloop.events import CallStarted
from agentloop.store import Hold
from tests.durability.agents import EffectLog, build_call, helper, pay
from tests.durability.budget_worker import LIMIT_USD
from tests.durability.model_server import build_prompt, connect_provider
from tests.durability.processes import receive_message, send_message, spawn_python, wait_until
from tests.stores.support import (
    create_schema_dsn,
    create_store,
    execute_sql,
    limit_file_size,
    lock_sqlite_file,
)

THREE_PAYMENTS_PROMPT = build_prompt(
    "paid", [build_call(pay, "a"), build_call(pay, "b")], [build_call(pay, "c")]
)


@pytest.fixture
def effect_log(tmp_path):
    return EffectLog(tmp_path / "effects")


async def run_job(model, location, effect_log, **options):
    async with (
        connect_provider(model.base_url, "job") as provider,
        create_store(location, **options) as store,
    ):
        job = NodeInput(helper, THREE_PAYMENTS_PROMPT, run_id="job", deps=effect_log)
        return await AgentLoop(provider, store=store).run_node(job)


def get_statuses(result):
    return [receipt.status for receipt in result.receipts]


async def test_superseded_worker_causes_no_further_side_effect(model, location, effect_log):
    async def run_second_worker(label):
        nonlocal second_result
        second_result = await run_job(model, location, EffectLog(effect_log.path))

    second_result, effect_log.after_effect = None, run_second_worker
    first_result = await run_job(model, location, effect_log)
    assert first_result.termination.kind == "superseded"
    assert second_result.termination.kind == "completed"
    assert get_statuses(second_result) == ["unknown", "ok", "ok"]
    assert effect_log.read_labels() == ["a", "b", "c"]
    assert len(model.charges["job"]) == 3


async def test_workers_started_concurrently_repeat_no_side_effect(model, location, effect_log):
    termination_counts = Counter()

    async def run_and_count_termination():
        termination_counts[(await run_job(model, location, effect_log)).termination.kind] += 1

    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(run_and_count_termination)
    assert set(termination_counts) <= {"completed", "superseded"}
    assert termination_counts["completed"]
    assert max(Counter(effect_log.read_labels()).values()) == 1


async def test_four_processes_stay_within_one_shared_budget(model, location, effect_log):
    request = {
        "location": location,
        "base_url": model.base_url,
        "log_path": str(effect_log.path),
        "run_count": 50,
    }
    command = "-m", "tests.durability.budget_worker", json.dumps(request)
    with ExitStack() as stack:
        workers = [stack.enter_context(spawn_python(*command)) for _ in range(4)]
        assert [receive_message(worker) for worker in workers] == ["ready"] * 4
        for worker in workers:
            send_message(worker, "go")
        termination_counts = sum(
            (Counter(receive_message(worker)) for worker in workers), Counter()
        )
    assert termination_counts.total() == 200
    assert set(termination_counts) - {"completed"} == {"budget_exhausted"}
    assert LIMIT_USD * 9 / 10 < model.get_billed_usd("shared") <= LIMIT_USD
    async with create_store(location) as store:
        balance = await store.balance("shared")
    assert balance.held == {}
    assert balance.spent["usd"] == model.get_billed_usd("shared")
    assert balance.spent["tokens"] == model.get_billed_tokens("shared")


async def test_killed_workers_reservation_expires_and_is_charged(location):
    script = f"""
import anyio, os
from agentloop.store import Hold
from tests.stores.support import create_store
async def main():
    async with create_store({location!r}) as store:
        reservation = Hold("orphaned", "agent", {{"tokens": 60}}, {{"shared": {{}}}}, lease=0.2)
        await store.reserve(reservation)
        os.kill(os.getpid(), 9)
anyio.run(main)
"""
    with spawn_python("-c", script) as worker:
        assert worker.wait() == -9

    async def get_spent():
        return (await store.balance("shared")).spent

    async with create_store(location) as store:
        assert await wait_until(get_spent) == {"tokens": 60}
        assert (await store.balance("shared")).held == {}
        reservations = [
            Hold(str(tokens), "agent", {"tokens": tokens}, {"shared": {"tokens": 100}})
            for tokens in (41, 40)
        ]
        assert [await store.reserve(reservation) for reservation in reservations] == [False, True]


async def test_run_continues_across_postgres_restarts(model, postgres, effect_log):
    async def restart_postgres(label):
        await anyio.to_thread.run_sync(postgres.restart)

    effect_log.after_effect = restart_postgres
    result = await run_job(model, create_schema_dsn(postgres), effect_log)
    assert result.unwrap() == "paid"
    assert get_statuses(result) == ["ok"] * 3
    assert effect_log.read_labels() == ["a", "b", "c"]


@pytest.mark.parametrize("cause", ["locked", "full", "unavailable"])
async def test_store_failure_stops_the_run_and_resume_completes_it(
    cause, request, model, effect_log
):
    location = effect_log.path.with_name("runs.db")
    if cause == "unavailable":
        location = create_schema_dsn(postgres := request.getfixturevalue("postgres"))
    create_fault = {
        "locked": lambda: lock_sqlite_file(location),
        "full": lambda: limit_file_size(location.with_name("runs.db-wal").stat().st_size),
        "unavailable": lambda: postgres.stop_temporarily(),
    }[cause]

    async def inject_fault(label):
        active_faults.enter_context(create_fault())

    with ExitStack() as active_faults:
        failed = await run_job(
            model, location, EffectLog(effect_log.path, inject_fault), timeout=1.5
        )
    assert (failed.termination.kind, failed.termination.detail.stage) == ("failed", "store")
    assert cause in failed.termination.message
    assert effect_log.read_labels() == ["a"]
    async with create_store(location) as store:
        intents = [entry for entry in await store.load("job") if isinstance(entry, CallStarted)]
    assert [intent.arguments["label"] for intent in intents] == ["a"]

    resumed = await run_job(model, location, effect_log)
    assert resumed.unwrap() == "paid"
    assert get_statuses(resumed) == ["unknown", "ok", "ok"]
    assert effect_log.read_labels() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("mutation_sql", "cause"),
    [
        ("UPDATE agentloop_runs SET format = 2", "newer agentloop"),
        ("DELETE FROM agentloop_appends WHERE revision > 2", "is corrupt"),
    ],
)
async def test_unreadable_journal_fails_the_run_instead_of_restarting_it(
    model, location, effect_log, mutation_sql, cause
):
    await run_job(model, location, effect_log)
    execute_sql(location, mutation_sql)
    result = await run_job(model, location, effect_log)
    assert result.termination.kind == "failed"
    assert cause in result.termination.message
    assert (effect_log.read_labels(), len(model.charges["job"])) == (["a", "b", "c"], 3)
