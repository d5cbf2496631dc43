"""The strict servers reject the requests that the vendors reject. Other tests rely on that."""

from dataclasses import replace

import pytest

from agentloop.messages import Message, Reasoning, ToolResult
from agentloop.provider import ToolSchema
from tests.providers.strict_server import PROTOCOLS, Reply, StrictServer
from tests.providers.support import build_request, run_attempt

TOOLS = (ToolSchema("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}}}),)
TASK = Message.user("Add.")

for_each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def reply_with_two_calls(recorded):
    return Reply("Adding.", [("add", {"a": 1}), ("add", {"a": 2})], thinking="Two sums.")


def build_results(message):
    return Message("tool", tuple(ToolResult(call.id, call.name, "3") for call in message.calls))


async def run_first_turn(protocol, **preamble):
    server = StrictServer(protocol, reply_with_two_calls)
    provider = server.connect()
    reply = (await run_attempt(provider, build_request(TASK, tools=TOOLS, **preamble))).message
    return server, provider, reply


@for_each_protocol
async def test_valid_history_is_accepted_and_billed(protocol):
    server, provider, reply = await run_first_turn(protocol)
    outcome = await run_attempt(
        provider, build_request(TASK, reply, build_results(reply), tools=TOOLS)
    )
    recorded = server.requests[1]
    assert (outcome.fault, outcome.finish, outcome.usage) == (None, "stop", recorded.usage)
    assert (recorded.extends_previous, recorded.results, recorded.tools) == (
        True,
        ["3", "3"],
        ["add"],
    )


@for_each_protocol
async def test_call_without_result_is_rejected(protocol):
    server, provider, reply = await run_first_turn(protocol)
    partial_results = Message("tool", build_results(reply).parts[:1])
    assert (
        await run_attempt(provider, build_request(TASK, reply, partial_results, tools=TOOLS))
    ).fault.status == 400
    assert len(server.rejections) == 1


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "gemini"])
async def test_missing_reasoning_state_is_rejected(protocol):
    server, provider, reply = await run_first_turn(protocol)
    parts = [part for part in reply.parts if not isinstance(part, Reasoning)]
    if protocol == "gemini":
        parts = [replace(part, state=None) for part in parts]
    await run_attempt(
        provider, build_request(TASK, Message("assistant", tuple(parts)), build_results(reply))
    )
    assert "reasoning" in server.rejections[0] or "signature" in server.rejections[0]


async def test_thinking_is_bound_to_its_prefix():
    _, provider, reply = await run_first_turn("anthropic", instructions="Be brief.")
    assert reply.parts[0].state.bound
    edited = build_request(TASK, reply, build_results(reply), tools=TOOLS, instructions="Be long.")
    assert (await run_attempt(provider, edited)).fault.kind == "state_rejected"


@for_each_protocol
async def test_overflow_error_reports_token_counts(protocol):
    server = StrictServer(protocol, reply_with_two_calls, window=500)
    fault = (await run_attempt(server.connect(), build_request(Message.user("word" * 997)))).fault
    expected_sizes = (None, None) if protocol == "openai-responses" else (500, 1000)
    assert (fault.kind, fault.limit, fault.input_tokens) == ("context_overflow", *expected_sizes)


@for_each_protocol
async def test_reply_is_truncated_at_max_tokens(protocol):
    outcome = await run_attempt(StrictServer(protocol, lambda _: "word" * 500).connect())
    assert (outcome.finish, outcome.usage.output_tokens) == ("length", 100)


@pytest.mark.parametrize("protocol", ["openai-responses", "anthropic", "gemini"])
async def test_token_count_equals_billed_input_tokens(protocol):
    _, provider, reply = await run_first_turn(protocol, instructions="Be brief.")
    request = build_request(
        TASK, reply, build_results(reply), tools=TOOLS, instructions="Be brief."
    )
    token_count = await provider.count_tokens(request)
    assert token_count == (await run_attempt(provider, request)).usage.input_tokens


async def test_cache_is_read_after_batch_longer_than_lookback():
    server = StrictServer("anthropic", lambda _: Reply(calls=[("add", {"a": 1})] * 30))
    provider, task = server.connect(), Message.user("word" * 2000)
    first = await run_attempt(provider, build_request(task, tools=TOOLS, max_tokens=999))
    second = await run_attempt(
        provider, build_request(task, first.message, build_results(first.message), tools=TOOLS)
    )
    assert first.usage.cache_write_tokens == first.usage.input_tokens
    assert second.usage.cache_read_tokens == first.usage.input_tokens
