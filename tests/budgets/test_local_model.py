"""Limits are enforced with a real model, as measured by its reported usage."""

import json
from dataclasses import replace

import pytest

from agentloop import (
    AgentLoop,
    AttemptEnded,
    Budget,
    ModelSettings,
    NodeInput,
    NodeSpec,
    RepeatedToolCall,
    Sampled,
    Tuning,
    tool,
)
from agentloop.providers import connect

QUESTION = "What is 17 plus 25?"


@tool(read_only=True)
async def add(a: int, b: int) -> int:
    """Add two numbers"""
    return a + b


def reject_answer(answer):
    raise ValueError(QUESTION)


ADDER = NodeSpec("adder", tools=[add], settings=ModelSettings(max_tokens=64))
REJECTING_ADDER = replace(ADDER, validator=reject_answer, detectors=())


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the model is slow, and the results do not depend on the backend


@pytest.fixture
async def loop(local_model):
    async with connect(f"llamacpp:{local_model.name}", base_url=local_model.base_url) as provider:
        yield AgentLoop(provider, tuning=Tuning(corrections=99, backoff=0.01))


@pytest.mark.parametrize("limit", [1_500, 5_000])
async def test_token_limit_is_enforced_and_more_than_half_is_used(loop, limit):
    job = NodeInput(REJECTING_ADDER, QUESTION, budget=Budget(tokens=limit))
    result = await loop.run_node(job)
    usage = result.usage
    assert (result.termination.kind, result.overspent) == ("budget_exhausted", ())
    assert limit / 2 < usage.total_tokens <= limit
    assert usage.estimated_tokens < usage.total_tokens
    assert result.receipts[0].result == "42"


async def test_sample_allows_prompt_whose_estimate_exceeds_limit(local_model):
    prompt, events = "Say hello." + "\n        self.value = value" * 200, []
    spec = NodeSpec("greeter", settings=ModelSettings(max_tokens=16))
    async with connect("llamacpp:under-an-alias", base_url=local_model.base_url) as provider:
        job = NodeInput(spec, prompt, budget=Budget(tokens=2_500))
        result = await AgentLoop(provider, on_event=events.append).run_node(job)
    sample, turn = (event for event in events if isinstance(event, AttemptEnded))
    (sampled,) = (event for event in events if isinstance(event, Sampled))
    assert (sample.purpose, turn.purpose) == ("sample", "turn")
    assert turn.usage.input_tokens <= sampled.high < result.usage.total_tokens + 1_000
    assert (result.usage.estimated_tokens, result.overspent) == (0, ())
    assert result.usage.total_tokens <= 2_500


async def test_model_call_limit_terminates_run_after_tool_call(loop):
    result = await loop.run_node(NodeInput(ADDER, QUESTION, budget=Budget(model_calls=1)))
    detail = result.termination.detail
    assert result.termination.kind == "budget_exhausted"
    assert (detail.key, detail.limit, detail.used) == ("model_calls", 1, 1)
    assert [receipt.result for receipt in result.receipts] == ["42"]


async def test_repeated_tool_call_terminates_run(loop):
    spec = replace(REJECTING_ADDER, detectors=[RepeatedToolCall(2)])
    result = await loop.run_node(NodeInput(spec, QUESTION, budget=Budget(turns=8)))
    detail = result.termination.detail
    assert result.termination.kind == "loop_detected"
    assert (detail.signal, detail.tool, detail.count) == ("repeated_tool_call", "add", 2)
    assert json.loads(detail.arguments) == {"a": 17, "b": 25}
    assert [receipt.result for receipt in result.receipts] == ["42", "42"]
