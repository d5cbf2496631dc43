"""Replies that are truncated at `max_tokens`."""

import pytest

from agentloop import AttemptDiscarded, ModelSettings
from agentloop.testing import Reply, call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


@pytest.mark.parametrize(
    ("options", "expected_max_tokens"),
    [
        ({"context_window": 1_000_000}, [16_384, 32_768, 65_536]),
        ({"max_output_tokens": 20_000}, [16_384, 20_000]),
        ({"max_output_tokens": 4096}, [4096]),
        ({"settings": ModelSettings(max_tokens=50)}, [50]),
    ],
)
async def test_truncated_reply_is_retried_with_doubled_max_tokens(options, expected_max_tokens):
    harness = await run_script(
        [Reply(f"Part {index}", finish="length") for index in range(len(expected_max_tokens))],
        **options,
    )
    assert [request.max_tokens for request in harness.requests] == expected_max_tokens
    assert (harness.result.termination.kind, harness.result.output) == ("output_truncated", None)
    assert harness.result.text == f"Part {len(expected_max_tokens) - 1}"
    assert [event.reason for event in harness.get_events(AttemptDiscarded)] == ["length"] * (
        len(expected_max_tokens) - 1
    )


async def test_doubled_max_tokens_is_limited_by_the_context_window():
    harness = Harness(lambda _: Reply(reasoning="Thinking.", finish="length"), context_window=8000)
    assert (await harness.run()).termination.kind == "output_truncated"
    assert [round(request.max_tokens, -2) for request in harness.requests] == [2000, 4000, 8000]
    assert harness.requests[-1].max_tokens < 8000


@pytest.mark.parametrize("arguments", ['{"path": "/ho', ""])
async def test_truncated_tool_call_is_not_executed(arguments):
    work = fake_tool("work")
    truncated_reply = Reply(
        calls=[call("work", {"n": 1}), call("work", arguments)], finish="length"
    )
    harness = await run_script(
        [truncated_reply, "Done."], tools=[work], settings=ModelSettings(max_tokens=50)
    )
    assert (get_statuses(harness.result), work.function.calls) == (["ok", "invalid"], [{"n": 1}])
    assert "cut off" in harness.result.receipts[1].result


async def test_truncated_run_resumes_after_steering():
    harness = Harness(
        [Reply("Hal", finish="length"), "Short."], settings=ModelSettings(max_tokens=50)
    )
    await harness.run()
    async with harness.loop.stream(harness.job) as run:
        run.steer("Be brief.")
        async for _ in run:
            pass
    assert run.result.output == "Short."


async def test_discard_event_is_emitted_only_for_a_truncated_reply_with_streamed_content():
    harness = await run_script([Reply(finish="length"), Reply("Hal", finish="length"), "Whole."])
    assert [event.reason for event in harness.get_events(AttemptDiscarded)] == ["length"]
