"""Truncation of large tool results, and reading them with `read_result`."""

import re

import pytest

from agentloop import AttemptStarted, Media, Message
from agentloop.events import encode_entry
from agentloop.messages import ToolResult
from agentloop.testing import Reply, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.compaction.support import (
    SENTENCE,
    CharacterCountContext,
    build_history,
    build_text,
    create_long_run,
    run_with_strategy,
)
from tests.kernel.support import get_request_text, run_script


def build_read_result_call(call_id="big", **arguments):
    return call("read_result", {"call_id": call_id, **arguments})


def count_result_tokens(request):
    return [len(result.text) // 4 for result in request.messages[-1].results]


async def run_tool_batch(result_sizes, **options):
    """Run one call per token count in `result_sizes`, and return the request with the results."""
    tools = [fake_tool("work", *map(build_text, result_sizes))]
    reply = Reply(calls=[call("work")] * len(result_sizes), usage=None)
    return (
        await run_with_strategy(CharacterCountContext(), reply, tools=tools, **options)
    ).requests[-1]


async def test_20_mb_result_is_truncated_stored_once_and_readable_by_range():
    text = "".join(f"line {n:09} 海\n" for n in range(1_100_000))
    script = [
        call("work", id="big"),
        build_read_result_call(offset=17 * 500_000, length=16),
        build_read_result_call(offset=len(text) - 17),
        build_read_result_call(),
        "Done.",
    ]
    harness = await run_script(script, tools=[fake_tool("work", text)], context_window=1_000_000)
    original, middle, end, first_page = harness.result.receipts
    assert original.truncated is True
    assert 60_000 < len(original.result.encode()) <= 65_536
    assert (original.result[:1000], original.result[-1000:]) == (text[:1000], text[-1000:])
    assert text.startswith(original.result[: int(re.search(r"offset=(\d+)", original.result)[1])])
    assert middle.result.startswith("line 000500000 海\n[")
    assert end.result == text[-17:]
    assert first_page.truncated is False
    assert text.startswith(first_page.result.rpartition("\n[")[0]) is True
    assert sum(len(encode_entry(entry)) for entry in await harness.loop.store.load("r")) < 200_000

    later_run = await run_script(
        [build_read_result_call(), "Done."],
        tools=[fake_tool("work")],
        history=harness.result.messages,
        context_window=1_000_000,
    )
    assert "gone with an earlier run" in later_run.result.receipts[0].result


async def test_stubbed_result_is_readable_with_read_result():
    script = [
        call("work", id="big"),
        *(call("work", {"n": n}) for n in range(40)),
        build_read_result_call(),
        "Done.",
    ]
    harness = create_long_run(script)
    assert (await harness.run()).receipts[-1].result == SENTENCE * 12
    assert 'see read_result("big")' in get_request_text(harness.requests[-2])


@pytest.mark.parametrize(
    ("read_call", "status", "expected_text"),
    [
        (build_read_result_call("nope"), "error", "No call has the id"),
        (build_read_result_call(offset=2), "error", "only 2 characters"),
        (build_read_result_call(offset=-1), "invalid", "integers"),
        (build_read_result_call(length=None), "ok", "ok"),
    ],
)
async def test_read_result_explains_invalid_arguments(read_call, status, expected_text):
    receipt = (
        await run_script([call("work", id="big"), read_call, "Done."], tools=[fake_tool("work")])
    ).result.receipts[1]
    assert (receipt.status, expected_text in receipt.result) == (status, True)


async def test_result_is_limited_to_quarter_of_input_limit():
    harness = create_long_run(turns=2, result=SENTENCE * 300)
    await harness.run()
    assert 900 < len(harness.result.receipts[0].result) / 4 < 1700


async def test_medium_results_share_input_limit_and_small_results_are_not_truncated():
    tools = [
        fake_tool("work", SENTENCE * 60, read_only=True),
        fake_tool("small", "Small.", read_only=True),
    ]
    script = [
        [call("small"), *[call("work")] * 30],
        build_read_result_call("call_9", offset=2000, length=64),
        "Done.",
    ]
    harness = await run_script(script, tools=tools, context_window=8000)
    assert count_input_tokens(harness.requests[1]) < 5600  # the input limit
    assert min(len(result.text) for result in harness.requests[1].messages[-1].results[1:]) > 250
    assert [receipt.truncated for receipt in harness.result.receipts[:31]] == [False] + [True] * 30
    assert harness.result.receipts[-1].result.startswith((SENTENCE * 60)[2000:2064])


async def test_tokens_unused_by_small_results_are_allocated_to_large_results():
    large_only, mixed = [
        await run_tool_batch([450] * 6 + [1] * small_count, max_context=2000)
        for small_count in (0, 6)
    ]
    assert count_result_tokens(mixed)[:6] == pytest.approx(
        count_result_tokens(large_only), rel=0.05
    )


async def test_large_batch_uses_at_most_half_of_input_limit_if_older_steps_exist():
    request = await run_tool_batch([450] * 6, history=build_history(2), max_context=2000)
    assert 800 < sum(count_result_tokens(request)) <= 1000


async def test_small_result_is_not_truncated_when_task_exceeds_input_limit():
    tools = [fake_tool("work", SENTENCE * 5)]
    harness = await run_script([call("work"), "Done."], prompt=SENTENCE * 5200, tools=tools)
    assert (
        harness.get_events(AttemptStarted)[1].estimate > harness.get_events(AttemptStarted)[1].room
    )
    assert harness.requests[1].messages[-1].results[0].text == SENTENCE * 5


@pytest.mark.parametrize("window", [100_000, 2900])
async def test_results_get_quarter_of_input_limit_when_task_exceeds_it(window):
    options = {"prompt": build_text(3000), "max_context": 2000, "context_window": window}
    assert 250 < sum(count_result_tokens(await run_tool_batch([400] * 4, **options))) <= 500


async def test_results_stay_within_window_when_task_exceeds_input_limit():
    request = await run_tool_batch([1300], prompt=build_text(7200), context_window=8000)
    assert count_result_tokens(request)[0] > 100
    assert count_input_tokens(request) < 8000


async def test_result_shorter_than_truncation_marker_is_not_truncated():
    tools = [fake_tool("work", "A short result.", read_only=True)]
    harness = await run_script([[call("work")] * 300, "Done."], tools=tools, max_context=1000)
    assert {receipt.result for receipt in harness.result.receipts} == {"A short result."}


async def test_results_at_end_of_history_are_truncated_not_stubbed():
    result = ToolResult("old", "work", SENTENCE * 900)
    history = [
        Message.user("Go."),
        Message("assistant", (call("work", id="old"),)),
        Message("tool", (result,)),
    ]
    harness = await run_script(["Done."], history=history, context_window=8000)
    assert "characters were cut" in harness.requests[0].messages[2].results[0].text
    assert harness.result.messages[2].results == [result]


async def test_images_over_input_limit_are_replaced_by_placeholder():
    tools = [fake_tool("work", Media("image/png", "AAAA"), read_only=True)]
    harness = await run_script([[call("work")] * 30, "Done."], tools=tools, context_window=8000)
    assert "was left out" in get_request_text(harness.requests[1])
