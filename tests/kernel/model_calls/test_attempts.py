"""Streaming one attempt: chunks, stall timeouts, finish reasons and size limits."""

from math import inf

import anyio
import pytest

from agentloop import AttemptDiscarded, TextDelta, Tuning, Usage
from agentloop.messages import Opaque, Reasoning
from agentloop.provider import (
    CallChunk,
    Finish,
    ProviderError,
    ReasoningChunk,
    TextChunk,
    UsageChunk,
)
from agentloop.reply.accumulator import Accumulator
from agentloop.testing import Fault, Reply, call, fake_tool
from tests.kernel.model_calls.support import ChunkProvider
from tests.kernel.support import Harness, run_script


@pytest.mark.parametrize(
    ("failed_reply", "reason"),
    [
        (Reply("Half", [call("work")], finish=None), "cut"),
        (Reply("Half", fault=Fault("overloaded", "Busy.")), "overloaded"),
        (Reply("Half", delay=inf), "stall"),
    ],
)
async def test_failed_stream_is_discarded_charged_and_retried(failed_reply, reason):
    work = fake_tool("work")
    harness = await run_script([failed_reply, "Whole."], tools=[work])
    assert (harness.result.output, work.function.calls) == ("Whole.", [])
    assert [(event.reason, event.retry) for event in harness.get_events(AttemptDiscarded)] == [
        (reason, True)
    ]
    assert "Half" not in harness.result.to_json()
    assert harness.result.usage.model_calls == 2
    assert harness.result.usage.estimated_tokens > 0


async def test_stream_that_is_always_incomplete_is_a_provider_error():
    result = (await run_script([Reply(f"Try {index}", finish=None) for index in range(5)])).result
    assert (result.termination.kind, result.termination.detail.kind) == ("provider_error", "cut")
    assert (result.output, result.text, len(result.messages)) == (None, "Try 4", 1)


async def test_stall_timeout_is_measured_from_the_last_content_chunk():
    start_time = anyio.current_time()
    harness = await run_script([Reply(["a"] * 5, delay=9)], stall_timeout=10)
    assert harness.result.output == "aaaaa"
    assert anyio.current_time() - start_time == pytest.approx(54)


@pytest.mark.parametrize("finish", ["refusal", "content_filter"])
async def test_refusal_executes_no_tool_calls(finish):
    result = (
        await run_script([Reply("No.", [call("work")], finish=finish)], tools=[fake_tool("work")])
    ).result
    assert (result.termination.kind, result.text, result.receipts) == ("refused", "No.", ())


async def test_paused_turn_is_resent_for_continuation():
    state = Opaque("scripted:model", {"search": 1})
    harness = await run_script([Reply(state=state, finish="pause"), "Done."])
    assert harness.requests[1].messages[-1].parts == (Reasoning("", state),)
    assert harness.result.output == "Done."


async def test_provider_exception_terminates_the_run_with_a_provider_error():
    result = await Harness([], model=ChunkProvider(TextChunk("Half"), KeyError("choices"))).run()
    assert (result.termination.kind, result.text) == ("provider_error", "Half")
    assert "KeyError" in result.termination.message


async def test_complete_reply_is_accepted_if_the_connection_fails_before_usage():
    connection_error = ProviderError(Fault("connection", "Reset."))
    result = await Harness(
        [], model=ChunkProvider(TextChunk("Whole."), Finish(), connection_error)
    ).run()
    assert (result.output, str(connection_error)) == ("Whole.", "connection: Reset.")
    assert result.usage.estimated_tokens == result.usage.total_tokens > 0


async def test_empty_and_usage_chunks_do_not_reset_the_stall_timeout():
    idle_chunks = [100, TextChunk(""), UsageChunk(Usage(7, 1))] * 4
    model = ChunkProvider(TextChunk("a"), *idle_chunks, Finish())
    harness = Harness([], model=model, tuning=Tuning(retries=0))
    result = await harness.run()
    assert (result.termination.detail.kind, len(harness.get_events(TextDelta))) == ("stall", 1)
    assert result.usage.input_tokens == 7
    assert result.usage.estimated_tokens == result.usage.output_tokens - 1 > 0


def test_new_call_id_starts_a_new_call_in_the_same_slot():
    accumulator = Accumulator()
    for chunk in (
        ReasoningChunk(""),
        CallChunk("{", name="a"),
        CallChunk("}", id="1"),
        CallChunk("{", id="2", name="b"),
        CallChunk("}", id="2"),
    ):
        accumulator.add_chunk(chunk)
    assert [(part.id, part.name, part.arguments) for part in accumulator.build_message().parts] == [
        ("1", "a", "{}"),
        ("2", "b", "{}"),
    ]


@pytest.mark.parametrize(
    ("chunks", "expected_limit"),
    [
        ([TextChunk("x" * (1 << 20))] * 9, "8,388,608 characters"),
        ([TextChunk("", slot) for slot in range(16_385)], "16,384 parts"),
    ],
    ids=["characters", "parts"],
)
async def test_oversized_reply_error_names_the_exceeded_limit(chunks, expected_limit):
    termination = (await Harness([], model=ChunkProvider(*chunks)).run()).termination
    assert (termination.kind, expected_limit in termination.message) == ("provider_error", True)
