"""Event streams: ordering, backpressure and steering."""

import anyio
import pytest

from agentloop import AttemptDiscarded, Budget, CallStarted, MisuseError, ReasoningDelta, TextDelta
from agentloop.testing import Reply, call, fake_tool
from tests.kernel.support import Harness, get_request_text


async def test_stream_yields_every_delta_and_journal_entry():
    script = [Reply("x", finish=None), call("work"), Reply(["a", "b"], reasoning="Hmm.")]
    harness = Harness(script, tools=[fake_tool("work")])
    async with harness.loop.stream(harness.job) as run:
        with pytest.raises(MisuseError, match="has not ended"):
            _ = run.result
        events = [event async for event in run]
        await harness.check_invariants(run.result)
    assert (events, run.run_id) == (harness.events, "r")
    deltas = [event for event in events if isinstance(event, TextDelta | ReasoningDelta)]
    assert [delta.text for delta in deltas] == ["x", "Hmm.", "a", "b"]
    assert [event for event in events if event not in deltas] == list(
        await harness.loop.store.load("r")
    )
    assert (
        events.index(deltas[0])
        < events.index(*harness.get_events(AttemptDiscarded))
        < events.index(deltas[1])
    )


async def test_slow_consumer_applies_backpressure_without_a_stall_timeout():
    harness = Harness([Reply(["x"] * 500)], stall_timeout=10)
    async with harness.loop.stream(harness.job) as run:
        await anyio.sleep(1000)
        assert len(harness.events) == 64
        assert len([event async for event in run if isinstance(event, TextDelta)]) == 500
    assert run.result.output == "x" * 500


async def test_deadline_is_enforced_while_the_consumer_is_blocked():
    harness = Harness([Reply(["x"] * 500)], budget=Budget(seconds=1))
    async with harness.loop.stream(harness.job) as run:
        await anyio.sleep(1.1)
        assert run.result.termination.detail.key == "seconds"


async def test_steering_message_is_appended_after_the_batch_and_requires_a_reply():
    script = [[call("work"), call("work")], Reply("First.", delay=1), "Second."]
    harness = Harness(script, tools=[fake_tool("work", delay=1)])
    async with harness.loop.stream(harness.job) as run:
        with pytest.raises(MisuseError, match="blank"):
            run.steer(" ")
        async for event in run:
            if isinstance(event, CallStarted) and event.call_id == "call_1":
                run.steer("Use metric.")
            elif event == TextDelta("First.", "r"):
                run.steer("And be brief.")
        with pytest.raises(MisuseError, match="has ended"):
            run.steer("Too late.")
    await harness.check_invariants(run.result)
    texts = [message.text or message.role for message in run.result.messages[1:]]
    assert texts == ["assistant", "tool", "Use metric.", "First.", "And be brief.", "Second."]


async def test_queued_steering_message_is_preserved_for_resume_after_a_stop():
    work = fake_tool("work", delay=5, read_only=True)
    harness = Harness([call("work"), "Done."], tools=[work])
    async with harness.loop.stream(harness.job) as run:
        await anyio.sleep(1)
        run.steer("Use metric.")
    assert run.result.messages[-1].text == "Use metric."
    await harness.run()
    assert get_request_text(harness.requests[-1]).endswith("ok\nUse metric.")
