"""What a stop does to a running call: the grace period of a write, and its artifacts."""

from datetime import UTC, datetime

import anyio
import pytest

from agentloop import Budget, Capability, DefaultContext, ToolContext, tool
from agentloop.stores import MemoryStore
from agentloop.testing import Reply, SeededClock, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_statuses
from tests.kernel.tool_calls.support import make_child_spec, make_delegate_call


async def stop_after(harness, *stops):
    """Call `stop` for each (delay, force). Return the result, and the run's duration."""
    start_time = anyio.current_time()
    async with harness.loop.stream(harness.job) as run:
        for delay, force in stops:
            await anyio.sleep(delay)
            run.stop(force=force)
    await harness.check_invariants(run.result)
    return run.result, round(anyio.current_time() - start_time, 3)


@pytest.mark.parametrize(
    ("options", "stops", "expected_status", "expected_duration"),
    [
        ({"delay": 5.5}, [(1, False)], "ok", 5.5),
        ({"delay": 6.5}, [(1, False)], "unknown", 6),
        ({"delay": 6.5}, [(1, False), (2, False)], "unknown", 6),
        ({"delay": 3}, [(1, True)], "unknown", 1),
        ({"delay": 3}, [(1, False), (1, True)], "unknown", 2),
        ({"delay": 3, "timeout": 2}, [(1, False)], "unknown", 2),
        ({"delay": 3, "idempotent": True}, [(1, False)], "unknown", 1),
        ({"delay": 3, "interruptible": True}, [(1, False)], "unknown", 1),
        ({"delay": 3, "read_only": True}, [(1, False)], "error", 1),
    ],
)
async def test_only_a_non_repeatable_write_continues_after_a_stop(
    options, stops, expected_status, expected_duration
):
    tools = [fake_tool("first", **options), fake_tool("second")]
    harness = Harness([[call("first"), call("second")]], tools=tools)
    result, duration = await stop_after(harness, *stops)
    assert (result.termination.kind, duration) == ("cancelled", expected_duration)
    assert get_statuses(result) == [expected_status, "skipped"]
    assert (len(harness.requests), tools[1].function.calls) == (1, [])


@pytest.mark.parametrize(
    ("stops", "expected_kind"), [([(1, False)], "cancelled"), ([(9, False)], "budget_exhausted")]
)
async def test_deadline_interrupts_a_write_immediately(stops, expected_kind):
    harness = Harness(
        [call("write")], tools=[fake_tool("write", delay=4)], budget=Budget(seconds=2)
    )
    result, _ = await stop_after(harness, *stops)
    assert (result.termination.kind, get_statuses(result)) == (expected_kind, ["unknown"])
    assert harness.events[-1].at - harness.events[0].at == pytest.approx(2)


async def test_concurrent_writes_all_finish():
    tools = [fake_tool("write", delay=3, parallel=True), fake_tool("read", delay=3, read_only=True)]
    harness = Harness(
        [[call("write", {"n": 1}), call("read"), call("write", {"n": 2})]], tools=tools
    )
    result, duration = await stop_after(harness, (1, False))
    assert (get_statuses(result), duration) == (["ok", "error", "ok"], 3)


@pytest.mark.parametrize(("force", "expected"), [(False, (["ok"], 3)), (True, (["unknown"], 1))])
async def test_write_of_a_child_has_the_grace_period(force, expected):
    child = make_child_spec([call("write")], tools=[fake_tool("write", delay=3)])
    result, duration = await stop_after(
        Harness([make_delegate_call()], tools=[delegate(child)]), (1, force)
    )
    assert (get_statuses(result.children[0]), duration) == expected
    assert len(child.model.requests) == 1


@pytest.mark.parametrize(
    ("stop_time", "expected"),
    [(0.5, ("unknown", 1, 0)), (1.5, ("unknown", 1.5, 1)), (2.5, ("ok", 3, 1))],
)
async def test_write_has_no_grace_period_while_it_runs_a_child(stop_time, expected):
    child = make_child_spec([Reply("Done.", delay=0.5)])

    @tool
    async def publish(context: ToolContext[None]) -> None:
        await anyio.sleep(1)
        await context.run_child(child, "Review.")
        await anyio.sleep(1)

    result, duration = await stop_after(
        Harness([call("publish")], tools=[publish]), (stop_time, False)
    )
    assert (*get_statuses(result), duration, len(child.model.requests)) == expected


def make_chapter_tool(**options):
    executions = []

    @tool(**options)
    async def write_chapters(context: ToolContext[None]) -> None:
        executions.append(1)
        context.emit("one", len(executions))
        if len(executions) == 1:
            context.emit("two", 1)
            await anyio.sleep(60)

    return write_chapters


def list_artifacts(result):
    return [(artifact.name, artifact.content) for artifact in result.artifacts]


@pytest.mark.parametrize("seconds", [None, 0.5])
@pytest.mark.parametrize(
    ("idempotent", "expected_after_resume"),
    [(False, [("one", 1), ("two", 1)]), (True, [("two", 1), ("one", 2)])],
)
async def test_artifacts_survive_a_stop_a_deadline_and_a_resume(
    seconds, idempotent, expected_after_resume
):
    tools = [make_chapter_tool(idempotent=idempotent)]
    harness = Harness(
        [call("write_chapters"), "Done."], tools=tools, budget=Budget(seconds=seconds)
    )
    result, _ = await stop_after(harness, (1, False))
    assert list_artifacts(result) == [("one", 1), ("two", 1)]
    assert list_artifacts(await harness.run(budget=None)) == expected_after_resume


async def test_component_failure_in_the_task_of_a_write_fails_the_run():
    class FailingStrategy(DefaultContext):
        def estimate(self, message, model):
            if message.results:
                raise OSError("No tokenizer.")
            return super().estimate(message, model)

    tools = [fake_tool("write", "x" * 100_000)]
    harness = Harness([call("write")], tools=tools, context_strategy=FailingStrategy())
    result = await harness.run()
    assert (result.termination.detail.stage, get_statuses(result)) == ("context", ["ok"])


async def test_write_is_denied_if_its_capability_expires_while_its_intent_is_stored():
    class SlowStore(MemoryStore):
        async def append(self, *arguments, sync=False):
            await anyio.sleep(60 * sync)
            await super().append(*arguments)

    write, expires = fake_tool("write"), datetime.fromtimestamp(SeededClock().now() + 30, UTC)
    options = {"store": SlowStore(), "capability": Capability(expires=expires)}
    result = await Harness([call("write"), "Done."], tools=[write], **options).run()
    assert (get_statuses(result), write.function.calls) == (["denied"], [])


async def test_store_failure_limits_a_concurrent_write_to_the_grace_period():
    class FailingStore(MemoryStore):
        async def append(self, *arguments, **options):
            if anyio.current_time() > start_time:
                raise OSError("The disk is full.")
            await super().append(*arguments, **options)

    tools = [
        fake_tool("write", delay=60, parallel=True),
        fake_tool("read", delay=1, read_only=True),
    ]
    start_time = anyio.current_time()
    result = await Harness([[call("write"), call("read")]], tools=tools, store=FailingStore()).run()
    assert (result.termination.kind, get_statuses(result)) == ("failed", ["unknown", "ok"])
    assert anyio.current_time() - start_time == pytest.approx(6)
