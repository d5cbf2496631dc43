import pytest

from agentloop import (
    AgentLoop,
)
from agentloop.stores import MemoryStore
from agentloop.testing import (
    RecordingLoop,
    Transcript,
    export_transcript,
)


@pytest.fixture(params=["recorded", "exported"])
def record(request, tmp_path):
    """Return a function that awaits `scenario(loop)` and returns its result and transcript."""

    async def record_scenario(provider, scenario, **options):
        store = MemoryStore()
        is_live = request.param == "recorded"
        loop = (RecordingLoop if is_live else AgentLoop)(provider, store=store, **options)
        result = await scenario(loop)
        transcript = loop.transcript if is_live else await export_transcript(store, result.run_id)
        transcript.save(tmp_path / "run.json")
        return result, Transcript.load(tmp_path / "run.json")

    return record_scenario
