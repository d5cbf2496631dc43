"""Scheduling the tool calls of one reply."""

import anyio
import pytest

from agentloop import tool
from agentloop.testing import Reply, call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


def make_timed_tool(log, name, seconds=1, **options):
    """Return a tool that appends `(name, index, start time)` to `log` and then sleeps."""

    async def work(index: int = 0) -> str:
        log.append((name, index, anyio.current_time()))
        await anyio.sleep(seconds - index / 100)
        return f"{name}{index}"

    return tool(work, name=name, **options)


async def test_reads_run_concurrently_and_writes_run_sequentially_in_order():
    log, start_time = [], anyio.current_time()
    tools = [make_timed_tool(log, "read", read_only=True), make_timed_tool(log, "write")]
    tool_names = ["read", "read", "write", "write", "read"]
    script = [[call(name, {"index": index}) for index, name in enumerate(tool_names)], "Done."]
    harness = await run_script(script, tools=tools)
    assert sorted((index, round(timestamp - start_time)) for _, index, timestamp in log) == list(
        enumerate([0, 0, 1, 2, 3])
    )
    results = [result.text for result in harness.requests[1].messages[-1].results]
    assert results == ["read0", "read1", "write2", "write3", "read4"]
    assert harness.result.receipts[0].duration == pytest.approx(1)


async def test_concurrency_is_limited_to_16_and_timeout_excludes_queue_time():
    log, start_time = [], anyio.current_time()
    tools = [make_timed_tool(log, "put", 10, parallel=True, timeout=11)]
    harness = await run_script([[call("put")] * 40, "Done."], tools=tools)
    assert [round(timestamp - start_time) for *_, timestamp in log] == [0] * 16 + [10] * 16 + [
        20
    ] * 8
    assert get_statuses(harness.result) == ["ok"] * 40


@pytest.mark.parametrize(
    ("call_count", "expected_executions", "expected_kind"),
    [(1024, 1024, "completed"), (1025, 0, "provider_error")],
)
async def test_oversized_batch_executes_no_calls(call_count, expected_executions, expected_kind):
    work = fake_tool("work", read_only=True)
    result = await Harness([Reply(calls=[call("work")] * call_count), "Done."], tools=[work]).run()
    assert len(work.function.calls) == expected_executions
    assert result.termination.kind == expected_kind
