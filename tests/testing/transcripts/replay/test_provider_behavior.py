"""Replay of adapted requests, blocks, a failed `describe`, omitted media and edited context."""

from dataclasses import replace

import anyio
import pytest

from agentloop import Budget, Media, NodeInput, NodeSpec, ToolContext, Usage, tool
from agentloop.provider import KeepAlive, UsageChunk
from agentloop.providers import Price
from agentloop.testing import (
    FakeContext,
    Fault,
    RecordingLoop,
    Reply,
    ScriptedProvider,
    call,
    fake_tool,
)
from tests.testing.transcripts.replay.support import (
    JOB,
    OSLO_CALL,
    assert_replay_matches,
    create_single_run,
)
from tests.tools.support import PNG

ADAPTED = Fault("request_adapted", "Unknown field", 400)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([*[ADAPTED] * 6, OSLO_CALL, ADAPTED, "Sunny."], "completed"),
        ([OSLO_CALL, Fault("refused", "Blocked", 403)], "refused"),
        ([Reply("Part", fault=Fault("refused", "Blocked"))], "refused"),
        ([Fault("overloaded", "Busy", 529, is_retryable=False)], "provider_error"),
        (["<think>Only this.</think>", Reply(["<thi", "nk>Hm.</think> Sunny."])], "completed"),
        ([[replace(OSLO_CALL, id="same")] * 2, "Sunny."], "completed"),
    ],
)
async def test_script_replays(record, script, kind):
    with ScriptedProvider(script) as provider:
        recording = await record(provider, create_single_run(JOB))
    assert recording[0].termination.kind == kind
    await assert_replay_matches(recording, create_single_run(JOB))


class FlakyProvider(ScriptedProvider):
    failure_count = 0

    async def describe(self, preamble):
        self.failure_count -= 1
        if self.failure_count >= 0:
            raise TimeoutError("The probe timed out.")
        return await super().describe(preamble)


@pytest.mark.parametrize("budget", [None, Budget(tokens=50_000), Budget(usd=1)])
@pytest.mark.parametrize("failure_count", [1, 3, 100])
async def test_failed_describe_replays(record, budget, failure_count):
    provider = FlakyProvider([OSLO_CALL, "Sunny."], price=Price(3, 15))
    provider.failure_count = failure_count
    scenario = create_single_run(replace(JOB, budget=budget))
    recording = await record(provider, scenario)
    assert recording[0].output == (None if budget and failure_count == 100 else "Sunny.")
    await assert_replay_matches(recording, scenario)


@pytest.mark.parametrize("create_strategy", [lambda: None, FakeContext])
async def test_omitted_media_replays(record, create_strategy):
    camera = fake_tool("camera", ["Photos:", *[Media.from_bytes(PNG, "image/png")] * 4])
    scenario = create_single_run(NodeInput(NodeSpec("a", tools=[camera]), "Go."))
    provider = ScriptedProvider([call("camera"), Fault("request_too_large", "Large", 413), "Done."])
    options = {"context_strategy": strategy} if (strategy := create_strategy()) else {}
    recording = await record(provider, scenario, **options)
    assert len(provider.requests[-1].messages[-1].results[0].media) == 2
    assert ", 2 media omitted" in recording[1].dumps()
    await assert_replay_matches(recording, scenario, **options)


class ContextEditingProvider(ScriptedProvider):
    async def stream(self, request):
        yield KeepAlive()
        async for chunk in super().stream(request):
            yield chunk
        yield UsageChunk(Usage(4096, 5), is_context_edited=True)


async def test_low_count_after_context_editing_is_not_replayed_as_truncation(record):
    scenario = create_single_run(replace(JOB, prompt="A long prompt. " * 8000))
    recording = await record(ContextEditingProvider(["Sunny."]), scenario)
    assert recording[0].output == "Sunny."
    await assert_replay_matches(recording, scenario)


async def test_transcript_has_the_artifacts_of_an_unfinished_call(record):
    @tool(read_only=True)
    async def crawl(context: ToolContext[None]) -> None:
        """Crawl."""
        context.emit("page", 1)
        await anyio.sleep_forever()

    job = NodeInput(NodeSpec("a", tools=[crawl]), "Go.", budget=Budget(seconds=5))
    result, transcript = await record(ScriptedProvider([call("crawl")]), create_single_run(job))
    assert [artifact.name for artifact in result.artifacts] == ["page"]
    assert transcript.nodes["1"][-1].artifacts == tuple(result.artifacts)


async def test_sink_of_a_recording_enters_the_tool_context():
    call_ids = []

    def ignore_event(event):
        pass

    ignore_event.enter_tool_context = lambda run_id, call_id: call_ids.append(call_id)
    provider = ScriptedProvider([replace(OSLO_CALL, id="first"), "Sunny."])
    await RecordingLoop(provider, on_event=ignore_event).run_node(JOB)
    assert call_ids == ["first"]
