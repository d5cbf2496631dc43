"""Tests against a real llama.cpp server, over each protocol that it supports."""

import pytest

from agentloop import AgentLoop, AttemptDiscarded, Message, ModelSettings, NodeInput, NodeSpec, tool
from agentloop.provider import Preamble
from agentloop.providers import connect
from tests.providers.support import build_request, run_attempt


@pytest.fixture
def anyio_backend():
    return "asyncio"


@tool(read_only=True)
async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is sunny in {city}."


@pytest.mark.parametrize("vendor", ["llamacpp", "openai-chat", "openai", "anthropic"])
async def test_run_with_tool_call_completes(local_model, vendor):
    spec = NodeSpec("forecaster", tools=[get_weather], settings=ModelSettings(max_tokens=80))
    events = []
    async with connect(f"{vendor}:{local_model.name}", base_url=local_model.base_url) as provider:
        loop = AgentLoop(provider, on_event=events.append)
        result = await loop.run_node(NodeInput(spec, "What is the weather in Paris?"))
    assert result.termination.kind == "completed", result.termination
    assert (result.receipts[0].status, result.receipts[0].arguments) == ("ok", {"city": "Paris"})
    assert result.usage.total_tokens > result.usage.estimated_tokens == 0
    assert not [event for event in events if isinstance(event, AttemptDiscarded)]


async def test_server_reports_context_window(local_model):
    provider = connect(f"llamacpp:{local_model.name}", base_url=local_model.base_url)
    assert (await provider.describe(Preamble())).context_window == local_model.context_window


@pytest.mark.parametrize("vendor", ["llamacpp", "openai", "anthropic"])
async def test_overflow_fault_reports_context_window_and_input_tokens(local_model, vendor):
    provider = connect(f"{vendor}:{local_model.name}", base_url=local_model.base_url)
    fault = (await run_attempt(provider, build_request(Message.user("word " * 3000)))).fault
    assert (fault.kind, fault.limit) == ("context_overflow", local_model.context_window)
    assert 3000 < fault.input_tokens < 3100


@pytest.mark.parametrize("vendor", ["llamacpp", "openai-chat", "openai", "anthropic"])
async def test_max_tokens_is_enforced_and_reported(local_model, vendor):
    provider = connect(f"{vendor}:{local_model.name}", base_url=local_model.base_url)
    outcome = await run_attempt(
        provider, build_request(Message.user("Tell a long story."), max_tokens=5)
    )
    assert (outcome.finish, outcome.usage.output_tokens) == ("length", 5)


async def test_token_count_equals_reported_input_tokens(local_model):
    provider = connect(f"anthropic:{local_model.name}", base_url=local_model.base_url)
    request = build_request(max_tokens=1, instructions="Be brief.")
    token_count = await provider.count_tokens(request)
    assert token_count == (await run_attempt(provider, request)).usage.input_tokens
