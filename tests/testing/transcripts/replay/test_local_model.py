"""A real model's run, replayed without the model."""

from dataclasses import replace

import pytest

from agentloop import Budget, ModelSettings, NodeInput, NodeSpec
from agentloop.providers import connect
from agentloop.stores import SqliteStore
from agentloop.testing import RecordingLoop, ReplayLoop, Transcript, export_transcript
from tests.testing.transcripts.cases import weather


@pytest.fixture
def anyio_backend():
    return "asyncio"  # with the real clock


async def test_resumed_run_replays_from_recording_and_export(local_model, tmp_path):
    spec = NodeSpec("forecaster", tools=[weather], settings=ModelSettings(max_tokens=64))
    job = NodeInput(spec, "What is the weather in Oslo?", run_id="job")

    async def run_scenario(loop):
        first = await loop.run_node(replace(job, budget=Budget(model_calls=1, tokens=1500)))
        assert first.termination.kind == "budget_exhausted"
        return await loop.run_node(replace(job, budget=Budget(model_calls=3, tokens=2500)))

    async with (
        connect(f"llamacpp:{local_model.name}", base_url=local_model.base_url) as provider,
        SqliteStore(tmp_path / "runs.db") as store,
    ):
        recorder = RecordingLoop(provider, store=store)
        recorded = await run_scenario(recorder)
        recorder.transcript.save(tmp_path / "recorded.json")
        (await export_transcript(store, "job")).save(tmp_path / "exported.json")
    assert recorded.receipts[0].status == "ok" and recorded.usage.model_calls > 1

    for name, real_tools in [("recorded.json", True), ("exported.json", False)]:
        assert local_model.base_url not in (tmp_path / name).read_text()
        with ReplayLoop(Transcript.load(tmp_path / name), real_tools=real_tools) as loop:
            replayed = await run_scenario(loop)
        assert replayed.termination == recorded.termination
        assert (replayed.messages, replayed.usage) == (recorded.messages, recorded.usage)
