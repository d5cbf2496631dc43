"""The limit on elapsed time, `Budget(seconds=)`."""

import threading
from math import inf

import anyio
import pytest

from agentloop import Budget, tool
from agentloop.testing import Fault, Reply, SeededClock, call, fake_tool
from tests.kernel.support import Harness, run_script


@pytest.mark.parametrize(
    "script",
    [
        [Reply(["a"] * 9, delay=0.3)],
        [Fault("rate_limit", "Slow.", 429, retry_after=60)],
        [call("work")],
    ],
    ids=["stream", "backoff", "tool"],
)
async def test_deadline_interrupts_current_step(script):
    start_time = anyio.current_time()
    result = (
        await run_script(script, tools=[fake_tool("work", delay=inf)], budget=Budget(seconds=1))
    ).result
    detail = result.termination.detail
    assert (detail.key, detail.limit, detail.used) == ("seconds", 1, 1)
    assert anyio.current_time() - start_time == pytest.approx(1)


@pytest.mark.threads
async def test_deadline_does_not_wait_for_blocking_tool():
    release_event, wait_results = threading.Event(), []

    @tool
    def block() -> None:
        wait_results.append(release_event.wait(30))

    # A separate seed gives unique ids. The thread outlives the test, and would block the write
    # calls of any later run with the same ids.
    clock = SeededClock("blocking")
    harness = Harness([call("block")], tools=[block], budget=Budget(seconds=0.05), clock=clock)
    result = await harness.run()
    assert (result.termination.detail.key, wait_results) == ("seconds", [])
    release_event.set()


async def test_elapsed_time_accumulates_across_resumes_and_excludes_suspension():
    tools = [fake_tool("work", delay=4), fake_tool("ask", approval=True, delay=inf)]
    harness = Harness([call("work"), call("ask")], tools=tools, budget=Budget(seconds=10))
    (pending,) = (await harness.run()).pending
    await anyio.sleep(1000)
    start_time = anyio.current_time()
    assert (await harness.run(decisions=[pending.approve()])).termination.detail.used == 10
    assert anyio.current_time() - start_time == pytest.approx(6)
    assert (await harness.run()).termination.detail.key == "seconds"
