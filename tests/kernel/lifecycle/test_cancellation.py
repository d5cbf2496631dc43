"""Stopping a run and canceling its task."""

import asyncio
from math import inf

import anyio
import pytest

from agentloop import Budget, RunStopped, TextDelta, ToolError, Tuning, tool
from agentloop.stores import MemoryStore
from agentloop.testing import Fault, Reply, call, fake_tool
from tests.kernel.support import Harness, assert_valid_history, get_statuses, run_script


class SlowStore(MemoryStore):
    async def append(self, *arguments, **options):
        await anyio.sleep(0.25)
        await super().append(*arguments, **options)
        await anyio.sleep(0.25)


def make_multi_stage_harness(stop_grace):
    """Return a harness with a delay in every stage, and the arguments passed to `write`."""
    tools = [fake_tool("read", delay=1, read_only=True), fake_tool("write", delay=1)]
    batch = [call("read"), call("write", {"n": 1}), call("write", {"n": 2})]

    def reply_to(request):
        if len(harness.requests) == 1:
            return Fault("server", "Oops.", 500, retry_after=1)
        is_first_turn = len(request.messages) == 1
        return (
            Reply("Working.", batch, delay=0.5)
            if is_first_turn
            else Reply(["Do", "ne."], delay=0.5)
        )

    harness = Harness(
        reply_to, tools=tools, store=SlowStore(), tuning=Tuning(stop_grace=stop_grace)
    )
    return harness, tools[1].function.calls


async def cancel_with_scope(harness, timeout):
    with anyio.move_on_after(timeout) as scope:
        await harness.loop.run_node(harness.job)
    return scope.cancelled_caught


async def cancel_around_stream(harness, timeout):
    with anyio.move_on_after(timeout) as scope:
        async with harness.loop.stream(harness.job) as run:
            async for _ in run:
                pass
    return scope.cancelled_caught


async def cancel_with_asyncio(harness, timeout):
    try:
        await asyncio.wait_for(harness.loop.run_node(harness.job), timeout)
    except TimeoutError:
        return True
    return False


async def test_stop_preserves_and_charges_partial_text():
    harness = Harness([Reply(["One. ", "Two. ", "Three."], delay=1)])
    async with harness.loop.stream(harness.job) as run:
        async for event in run:
            if isinstance(event, TextDelta) and event.text == "Two. ":
                run.stop()
    await harness.check_invariants(run.result)
    assert (run.result.termination.kind, run.result.text) == ("cancelled", "One. Two. ")
    assert run.result.usage.estimated_tokens == run.result.usage.total_tokens > 0


async def test_exiting_the_stream_cancels_the_run_and_propagates_the_callers_exception():
    harness = Harness([Reply(["x"] * 500)])
    with pytest.raises(KeyError):
        async with harness.loop.stream(harness.job) as run:
            await anyio.sleep(1)
            raise KeyError("mine")
    assert run.result.termination.kind == "cancelled"
    await harness.check_invariants(run.result)


@pytest.mark.parametrize(
    "cancel_run", [cancel_with_scope, cancel_around_stream, cancel_with_asyncio]
)
@pytest.mark.parametrize(
    ("stop_grace", "write_statuses"),
    [(0, {("ok", "unknown", "skipped"), ("ok", "ok", "unknown")}), (5, {("ok", "ok", "skipped")})],
)
async def test_cancellation_at_any_stage_leaks_no_task_and_stores_a_valid_history(
    cancel_run, stop_grace, write_statuses, anyio_backend_name
):
    if cancel_run is cancel_with_asyncio and anyio_backend_name == "trio":
        pytest.skip("only asyncio supports Task.cancel()")
    observed_statuses, timeout, task_count = set(), 0.1, len(anyio.get_running_tasks())
    while await cancel_run(
        (harness_and_writes := make_multi_stage_harness(stop_grace))[0], timeout
    ):
        harness, writes = harness_and_writes
        assert len(anyio.get_running_tasks()) == task_count
        stored_result = await harness.fold_stored_journal()
        assert_valid_history(stored_result.messages)
        assert harness.get_events(RunStopped) == [harness.events[-1]]
        assert sum(
            status in ("ok", "unknown") for status in get_statuses(stored_result)[1:]
        ) == len(writes)
        observed_statuses.add(tuple(get_statuses(stored_result)))
        assert (await harness.run()).output == "Done."
        assert len(writes) == len({write["n"] for write in writes})
        timeout += 0.25
    assert observed_statuses >= {
        (),
        ("error", "skipped", "skipped"),
        ("ok", "skipped", "skipped"),
        *write_statuses,
        ("ok", "ok", "ok"),
    }
    assert any("unknown" in statuses for statuses in observed_statuses) == (stop_grace == 0)


async def test_hanging_store_delays_cancellation_by_five_seconds():
    class HangingStore(MemoryStore):
        async def append(self, *arguments, **options):
            await anyio.sleep(inf)

    async def handle_event_slowly(event):
        await anyio.sleep(1)

    harness, start_time = (
        Harness(["Done."], store=HangingStore(), on_event=handle_event_slowly),
        anyio.current_time(),
    )
    assert await cancel_with_scope(harness, 1)
    assert (anyio.current_time() - start_time, harness.requests) == (pytest.approx(6), [])


async def test_stream_can_be_canceled_while_loading_the_journal():
    class HangingStore(MemoryStore):
        async def load(self, run_id):
            await anyio.sleep(inf)

    harness = Harness([], store=HangingStore())
    assert (await cancel_around_stream(harness, 1), harness.events) == (True, [])


async def test_termination_is_stored_despite_a_second_cancellation(anyio_backend_name):
    if anyio_backend_name == "trio":
        pytest.skip("only asyncio supports Task.cancel()")
    harness = Harness([Reply("Slow.", delay=9)], store=SlowStore(), budget=Budget(seconds=1))
    assert await cancel_with_asyncio(harness, 1.1)
    assert (await harness.fold_stored_journal()).termination.kind == "budget_exhausted"


async def test_canceled_future_in_a_policy_or_sink_is_handled_as_an_error(anyio_backend_name):
    if anyio_backend_name == "trio":
        pytest.skip("only asyncio has futures")

    async def await_canceled_future(_):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    assert (await run_script(["Done."], on_event=await_canceled_future)).result.output == "Done."
    result = (
        await run_script([call("work")], tools=[fake_tool("work")], policy=await_canceled_future)
    ).result
    assert result.termination.detail.stage == "policy"


async def test_stop_after_a_failed_termination_emits_no_second_termination():
    class FailingStore(MemoryStore):
        async def append(self, *arguments, **options):
            raise OSError("disk full")

    harness = Harness(
        [],
        store=FailingStore(),
        on_event=lambda event: isinstance(event, RunStopped) and run.stop(),
    )
    async with harness.loop.stream(harness.job) as run:
        await anyio.sleep(1)
    assert [event.termination.kind for event in harness.get_events(RunStopped)] == ["failed"]


@pytest.mark.parametrize("cancel_run", [cancel_with_scope, cancel_with_asyncio])
async def test_cancellation_propagates_through_a_tools_task_group(cancel_run, anyio_backend_name):
    if cancel_run is cancel_with_asyncio and anyio_backend_name == "trio":
        pytest.skip("only asyncio supports Task.cancel()")

    async def raise_on_cancellation():
        try:
            await anyio.sleep(inf)
        finally:
            if cancel_run is cancel_with_scope:
                raise ToolError("Interrupted.")

    @tool
    async def start_tasks() -> None:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(raise_on_cancellation)
            task_group.start_soon(anyio.sleep, inf)

    harness = Harness([call("start_tasks"), "Done."], tools=[start_tasks])
    assert (await cancel_run(harness, 1), len(harness.requests)) == (True, 1)
