"""A real model completes a run whose history is several times its context window."""

import httpx
import pytest

from agentloop import AgentLoop, AttemptEnded, Compacted, LimitLearned, Message, NodeInput, NodeSpec
from agentloop.providers import connect
from tests.budgets.texts import generate_text

NOTES = [f"Note {number}: {generate_text('prose', 1_000, number)}" for number in range(40)]
HISTORY = [
    message for note in NOTES for message in (Message.user(note), Message.assistant("Noted."))
]
JOB = NodeInput(NodeSpec("quiz"), "What is the capital of France?", history=HISTORY)


@pytest.fixture(scope="module", autouse=True)
def long_history_check(local_model):
    url = local_model.base_url.removesuffix("/v1") + "/tokenize"
    response = httpx.post(url, json={"content": " ".join(NOTES)}, trust_env=False).json()
    assert len(response["tokens"]) > 4 * local_model.context_window


async def run_and_collect_events(local_model, **options):
    events = []
    model_name, url = f"llamacpp:{local_model.name}", local_model.base_url
    async with connect(model_name, base_url=url, max_output_tokens=24, **options) as provider:
        result = await AgentLoop(provider, on_event=events.append).run_node(JOB)
    assert "Paris" in result.unwrap()
    assert result.messages[: len(HISTORY)] == tuple(HISTORY)
    return [event for event in events if isinstance(event, AttemptEnded | LimitLearned | Compacted)]


async def test_compaction_is_proactive_if_server_reports_window(local_model):
    summary, compacted, turn = await run_and_collect_events(local_model)
    assert (summary.purpose, summary.fault, turn.fault) == ("summary", None, None)
    assert compacted.trigger == "proactive"
    assert compacted.after < local_model.context_window < compacted.before


async def test_window_is_learned_from_overflow_error(local_model):
    events = await run_and_collect_events(local_model, context_window=32_000)
    rejected, learned, summary, compacted, turn = events
    assert (rejected.fault.kind, rejected.usage.total_tokens) == ("context_overflow", 0)
    assert (learned.key, learned.tokens) == ("context_window", local_model.context_window)
    assert (summary.fault, compacted.trigger, turn.fault) == (None, "reactive", None)
