"""Reservations on a `SharedBudget`: contention, release, expiry and store failures."""

from itertools import count

import anyio
import pytest

from agentloop import (
    AttemptStarted,
    Budget,
    BudgetWarning,
    NodeInput,
    Overspent,
    SharedBudget,
    Usage,
)
from agentloop.stores import MemoryStore
from agentloop.testing import FakeContext, Reply, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.budget.support import (
    DELEGATE_CALL,
    PROSE,
    SHARED_BUDGET,
    GreedyModel,
    create_child_spec,
    create_work_tools,
)
from tests.kernel.support import Harness, make_tool_calling_model, run_script


class ContendedStore(MemoryStore):
    """A store that rejects every other reservation, starting with the first. Each takes 1 s."""

    def __init__(self):
        super().__init__()
        self._attempt_numbers = count()

    async def reserve(self, reservation):
        is_reserved = next(self._attempt_numbers) % 2 and await super().reserve(reservation)
        await anyio.sleep(1)
        return is_reserved


def create_failing_store(method_name):
    async def raise_os_error(*arguments):
        raise OSError("Down.")

    store = MemoryStore()
    setattr(store, method_name, raise_os_error)
    return store


async def run_during_other_reservation(harness, other_run_delay):
    """Run the harness's job while another run reserves all of `SHARED_BUDGET` for 200 seconds."""
    slow_job = NodeInput(
        create_child_spec([Reply("Done.", delay=100)]), "Go.", shared_budgets=[SHARED_BUDGET]
    )

    async def run_slow_job():
        await anyio.sleep(other_run_delay)
        await harness.loop.run_node(slow_job)

    async with anyio.create_task_group() as group:
        group.start_soon(run_slow_job)
        await anyio.sleep(1)
        return await harness.loop.run_node(harness.job)


async def test_usage_of_one_run_reduces_shared_budget_for_next_run():
    harness = Harness(
        lambda _: Reply("Done.", usage=Usage(100, 8850)), shared_budgets=[SHARED_BUDGET]
    )
    termination_kinds = [(await harness.run(run_id=run_id)).termination.kind for run_id in "ab"]
    assert (termination_kinds, len(harness.requests)) == (["completed", "budget_exhausted"], 1)


async def test_concurrent_runs_stay_within_shared_budget_and_exhaustion_prevents_calls():
    model, shared_budget = GreedyModel(delay=40), SharedBudget("tenant", Budget(tokens=60_000))
    harness = Harness(model, tools=create_work_tools(), shared_budgets=[shared_budget], run_id=None)
    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(harness.loop.run_node, harness.job)
    balance = await harness.loop.store.balance("tenant")
    assert 57_000 < model.billed_usage.total_tokens <= 60_000
    assert balance.spent["tokens"] == model.billed_usage.total_tokens
    assert (balance.held, balance.by_agent) == ({}, {"main": balance.spent})
    assert len(harness.get_events(BudgetWarning)) == 1
    request_count = len(harness.requests)
    late_result = await harness.loop.run_node(
        NodeInput(harness.job.spec, PROSE * 9, shared_budgets=[shared_budget])
    )
    assert late_result.termination.detail.scope == "shared:tenant"
    assert len(harness.requests) == request_count
    assert "'tenant'" in late_result.termination.message


async def test_tool_calls_count_against_shared_budget():
    shared_budget = SharedBudget("pool", Budget(tool_calls=3))
    harness = Harness(
        make_tool_calling_model(),
        tools=create_work_tools(),
        shared_budgets=[shared_budget],
        store=ContendedStore(),
        run_id=None,
    )
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(harness.loop.run_node, harness.job)
    assert len(harness.job.spec.tools[0].function.calls) == 3


async def test_child_overspend_of_shared_budget_is_reported_once():
    spec = create_child_spec([Reply("Long.", usage=Usage(50, 20_000))])
    harness = await run_script(
        [DELEGATE_CALL], tools=[delegate(spec)], shared_budgets=[SHARED_BUDGET]
    )
    assert [event.detail.scope for event in harness.get_events(Overspent)] == ["shared:pool"]


async def test_reply_truncated_by_other_reservations_is_regenerated_after_release():
    def reply_to(request):
        if request.messages[0].text == "Slow.":
            return Reply("Done.", delay=5)
        return Reply("Hal", finish="length") if request.max_tokens < 4000 else "Whole."

    harness = Harness(reply_to, shared_budgets=[SharedBudget("pool", Budget(tokens=19_000))])
    async with anyio.create_task_group() as group:
        group.start_soon(
            harness.loop.run_node,
            NodeInput(harness.job.spec, "Slow.", shared_budgets=harness.job.shared_budgets),
        )
        await anyio.sleep(1)
        assert (await harness.loop.run_node(harness.job)).output == "Whole."


async def test_wait_for_shared_budget_ends_within_two_seconds_of_release():
    harness = Harness(["Done."], shared_budgets=[SHARED_BUDGET])
    await run_during_other_reservation(harness, other_run_delay=0)
    slow_attempt, delayed_attempt = harness.get_events(AttemptStarted)
    assert 200 <= delayed_attempt.at - slow_attempt.at < 202


async def test_other_reservations_do_not_change_max_turns_to_budget_exhausted():
    tools = [fake_tool("work", delay=5)]
    harness = Harness(
        [call("work")], tools=tools, shared_budgets=[SHARED_BUDGET], budget=Budget(turns=1)
    )
    assert (
        await run_during_other_reservation(harness, other_run_delay=2)
    ).termination.kind == "max_turns"


async def test_interrupted_reservation_is_released():
    shared_budget = SharedBudget("pool", Budget(tokens=9000))
    harness = await run_script(
        [], shared_budgets=[shared_budget], store=ContendedStore(), budget=Budget(seconds=1.5)
    )
    await anyio.sleep(100)
    balance = await harness.loop.store.balance("pool")
    assert (balance.spent, balance.held) == ({}, {})


@pytest.mark.parametrize("method_name", ["balance", "remember", "renew"])
async def test_store_error_on_shared_budget_fails_run(method_name):
    options = {"shared_budgets": [SHARED_BUDGET], "context_strategy": FakeContext(2200)}
    harness = Harness(
        [Reply("Done.", delay=60)], store=create_failing_store(method_name), **options
    )
    termination = (await harness.run()).termination
    assert (termination.kind, termination.detail.stage) == ("failed", "store")


async def test_reservation_is_released_if_storing_warning_fails():
    options = {"shared_budgets": [SHARED_BUDGET], "context_strategy": FakeContext(2200)}
    harness = await run_script([], store=create_failing_store("remember"), **options)
    balance = await harness.loop.store.balance("pool")
    assert (harness.result.termination.kind, balance.spent, balance.held) == ("failed", {}, {})


async def test_unrenewed_reservation_is_charged_after_30_seconds():
    harness, spent_tokens = Harness([Reply("Done.", delay=60)], shared_budgets=[SHARED_BUDGET]), []
    harness.loop.store.renew = lambda reservation_id: anyio.sleep(0)
    async with anyio.create_task_group() as group:
        group.start_soon(harness.run)
        for seconds in (29, 2):
            await anyio.sleep(seconds)
            spent_tokens.append((await harness.loop.store.balance("pool")).spent.get("tokens"))
    assert spent_tokens == [None, 9000]
