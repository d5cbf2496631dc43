"""Worker threads and context variables of tool calls."""

import threading
from contextvars import ContextVar

import anyio
import pytest

from agentloop import Tool, Tuning, tool
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


@pytest.mark.threads
async def test_sync_tools_run_concurrently_in_worker_threads():
    barrier = threading.Barrier(2, timeout=30)

    @tool(read_only=True)
    def wait_at_barrier() -> bool:
        barrier.wait()
        return threading.current_thread() is threading.main_thread()

    async def return_text():
        return "awaited"

    wrapped_tool = Tool("wrapped", "", {"type": "object"}, lambda: return_text())
    script = [[call("wait_at_barrier"), call("wait_at_barrier"), call("wrapped")], "Done."]
    result = (await run_script(script, tools=[wait_at_barrier, wrapped_tool])).result
    assert [receipt.result for receipt in result.receipts] == ["false", "false", "awaited"]


@pytest.mark.threads
async def test_no_write_starts_while_an_abandoned_thread_may_be_writing():
    thread_started, thread_released, log = threading.Event(), threading.Event(), []

    @tool
    def blocking_write() -> None:
        thread_started.set()
        thread_released.wait(30)
        log.append("blocking_write")

    @tool(read_only=True)
    async def release_thread() -> None:
        thread_released.set()

    @tool
    async def later_write() -> None:
        log.append("later_write")

    short_timeout_write = fake_tool("short_timeout_write", timeout=0.001)
    script = [
        [
            call(name)
            for name in ("blocking_write", "short_timeout_write", "release_thread", "later_write")
        ],
        "Done.",
    ]
    harness = Harness(
        script, tools=[blocking_write, short_timeout_write, release_thread, later_write]
    )
    async with harness.loop.stream(harness.job):
        await anyio.to_thread.run_sync(thread_started.wait)
    result = await harness.run()
    assert get_statuses(result) == ["unknown", "skipped", "ok", "ok"]
    assert "may still be writing" in result.receipts[1].result
    assert (log, short_timeout_write.function.calls) == (["blocking_write", "later_write"], [])


@pytest.mark.threads
async def test_thread_that_starts_after_the_timeout_does_not_call_the_tool(monkeypatch):
    deferred_functions, log = [], []

    async def defer_thread_start(function, **options):
        deferred_functions.append(function)
        await anyio.sleep_forever()

    @tool(timeout=0.001)
    def write() -> None:
        log.append("wrote")

    monkeypatch.setattr(anyio.to_thread, "run_sync", defer_thread_start)
    await run_script([call("write"), "Done."], tools=[write], tuning=Tuning(parallel_calls=1))
    deferred_functions[0]()
    assert log == []


@pytest.mark.threads
async def test_generator_result_is_consumed_in_the_worker_thread():
    @tool
    def return_generator() -> object:
        return (threading.current_thread() is threading.main_thread() for _ in range(1))

    harness = await run_script([call("return_generator"), "Done."], tools=[return_generator])
    assert harness.result.receipts[0].result == "[false]"


@pytest.mark.parametrize("call_count", [1, 2])
async def test_tool_runs_in_a_copy_of_the_callers_context_variables(call_count):
    tenant = ContextVar("tenant")

    @tool(read_only=True)
    async def switch_tenant() -> list[str]:
        initial_tenant = tenant.get()
        tenant.set("other")
        await anyio.sleep(1)
        return [initial_tenant, tenant.get()]

    tenant.set("mine")
    result = (
        await run_script([[call("switch_tenant")] * call_count, "Done."], tools=[switch_tenant])
    ).result
    assert {receipt.result for receipt in result.receipts} == {'["mine","other"]'}
    assert tenant.get() == "mine"
