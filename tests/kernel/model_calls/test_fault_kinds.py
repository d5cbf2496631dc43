"""Safety blocks, adapted requests, keep-alives and context that the server edits."""

import anyio
import pytest

from agentloop import (
    AttemptDiscarded,
    AttemptEnded,
    AttemptStarted,
    Compacted,
    InputDropped,
    LimitLearned,
    Message,
    ModelSettings,
    Tuning,
    Usage,
)
from agentloop.provider import (
    CallChunk,
    Finish,
    KeepAlive,
    ModelInfo,
    ProviderError,
    ReasoningChunk,
    TextChunk,
    UsageChunk,
)
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool
from tests.kernel.model_calls.support import SERVER_FAULT, ChunkProvider
from tests.kernel.support import Harness, run_script

ADAPTED = Fault("request_adapted", "stream_options is not supported.", 400, billable=False)
OVERFLOW = Fault("context_overflow", "Too long.", 400, billable=False)


@pytest.mark.parametrize(
    "chunks",
    [
        [ProviderError(Fault("refused", "Blocked.", 403))],
        [CallChunk("{}", name="write"), Finish(), ProviderError(Fault("refused", "Blocked."))],
        [Finish("content_filter"), ProviderError(SERVER_FAULT)],
    ],
)
async def test_safety_block_is_neither_retried_nor_continued_on_a_fallback(chunks):
    fallback, write = ScriptedProvider([call("write")]), fake_tool("write")
    harness = await run_script(
        [], model=ChunkProvider(*chunks), fallbacks=[fallback], tools=[write]
    )
    assert harness.result.termination.kind == "refused"
    assert (len(harness.get_events(AttemptStarted)), write.function.calls) == (1, [])


@pytest.mark.parametrize(("count", "expected_kind"), [(8, "completed"), (9, "provider_error")])
async def test_adapted_request_is_repeated_at_once_and_is_not_a_retry(count, expected_kind):
    harness = Harness([*[ADAPTED] * count, "Done."], tuning=Tuning(retries=0))
    assert (await harness.run()).termination.kind == expected_kind
    assert {(e.retry, e.delay) for e in harness.get_events(AttemptDiscarded)} == {(False, 0)}


@pytest.mark.parametrize("kind", ["rate_limit", "overloaded"])
async def test_fault_that_forbids_a_retry_can_still_use_a_fallback(kind):
    fault = Fault(kind, "No.", is_retryable=False)
    assert (await run_script([fault])).result.termination.kind == "provider_error"
    assert (await run_script([fault], fallbacks=[ScriptedProvider(["Hi."])])).result.output == "Hi."


@pytest.mark.parametrize(
    ("hides_reasoning", "first_chunk", "ping_count", "expected"),
    [
        (True, KeepAlive(), 100, (None, 100)),
        (True, ReasoningChunk(""), 100, (None, 100)),
        (True, ReasoningChunk(""), 200, ("stall", 120)),
        (True, TextChunk("A"), 100, ("stall", 10)),
        (True, CallChunk("{", name="work"), 100, ("stall", 10)),
        (True, Finish(), 100, (None, 10)),
        (False, ReasoningChunk("Hm."), 100, ("stall", 10)),
    ],
)
async def test_keep_alive_defers_the_stall_timeout_only_during_hidden_reasoning(
    hides_reasoning, first_chunk, ping_count, expected
):
    class ReasoningProvider(ChunkProvider):
        async def describe(self, preamble):
            return ModelInfo(hides_reasoning=hides_reasoning, stall_timeout=10)

    model = ReasoningProvider(
        first_chunk, *[1, KeepAlive()] * ping_count, TextChunk("42"), Finish()
    )
    start_time = anyio.current_time()
    harness = await run_script([], model=model, tuning=Tuning(retries=0, corrections=0))
    (ended,) = harness.get_events(AttemptEnded)
    assert (ended.fault and ended.fault.kind, round(anyio.current_time() - start_time)) == expected


async def test_attempt_records_the_response_and_the_time_to_its_first_chunk():
    model = ChunkProvider(2, TextChunk("A"), 3, Finish("stop", "resp_1", "model-2027"))
    (ended,) = (await run_script([], model=model)).get_events(AttemptEnded)
    assert (ended.response_id, ended.response_model) == ("resp_1", "model-2027")
    assert ended.first_chunk_seconds == pytest.approx(2)


@pytest.mark.parametrize(
    ("is_requested", "is_reported"), [(True, False), (False, True), (False, False)]
)
async def test_low_count_after_server_side_editing_is_not_truncation(is_requested, is_reported):
    class EditingProvider(ChunkProvider):
        async def describe(self, preamble):
            return ModelInfo(edits_context=is_requested)

    model = EditingProvider(TextChunk("Done."), Finish(), UsageChunk(Usage(4096, 5), is_reported))
    harness = await run_script([], prompt="word " * 40_000, model=model)
    is_edited = is_requested or is_reported
    assert (harness.result.termination.kind == "completed") == is_edited
    assert bool(harness.get_events(InputDropped)) != is_edited


async def test_input_limit_below_the_context_window_triggers_compaction():
    harness = await run_script(["Done."], context_window=400_000, max_input_tokens=272_000)
    assert harness.get_events(AttemptStarted)[0].room == 258_400


async def test_overflow_without_any_token_count_reduces_the_output_limit_and_learns_no_window():
    harness = await run_script([OVERFLOW, OVERFLOW, "Done."])
    assert [request.max_tokens for request in harness.requests] == [16_384, 4096, 1024]
    assert {entry.key for entry in harness.get_events(LimitLearned)} == {"max_output_tokens"}
    minimal = await run_script([OVERFLOW], settings=ModelSettings(max_tokens=16))
    assert minimal.result.termination.kind == "context_overflow"


async def test_overflow_without_any_token_count_compacts_a_large_input_and_learns_no_window():
    script = [Reply(calls=[call("read")], usage=None), OVERFLOW, "Done."]
    tools = [fake_tool("read", "word " * 5000, read_only=True)]
    harness = await run_script(script, tools=tools, settings=ModelSettings(max_tokens=500))
    assert [entry.trigger for entry in harness.get_events(Compacted)] == ["reactive"]
    assert harness.get_events(LimitLearned) == []


async def test_safety_block_of_a_summary_terminates_the_run():
    history = [Message.user("word " * 500), Message.assistant("word " * 500)] * 10
    script = [Fault("refused", "Blocked.", 403)]
    harness = await run_script(script, history=history, context_window=8000)
    assert harness.result.termination.kind == "refused"
    assert [entry.purpose for entry in harness.get_events(AttemptStarted)] == ["summary"]
