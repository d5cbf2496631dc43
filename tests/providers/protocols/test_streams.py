"""Stream decoding on synthetic events: tool calls, usage, finish reasons and reasoning state."""

import json
from decimal import Decimal

import pytest

from agentloop.messages import Message, ToolResult
from agentloop.values.usage import Usage
from tests.providers.support import (
    build_request,
    build_stream_handler,
    capture_request_body,
    connect_mock,
    encode_sse,
    run_attempt,
)

STOP_EVENT = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
MESSAGE_STOP = {"type": "message_stop"}


def build_usage_event(output_tokens):
    """Build a final event with usage but no finish reason, for Chat Completions or Anthropic."""
    usage = {"prompt_tokens": 9, "completion_tokens": output_tokens, "output_tokens": output_tokens}
    return {"type": "message_delta", "usage": usage}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def decode_events(vendor, *events):
    return run_attempt(connect_mock(f"{vendor}:m", build_stream_handler(encode_sse(*events))))


def build_delta_event(**fields):
    return {"choices": [{"delta": fields}]}


async def encode_follow_up(vendor, reply):
    results = tuple(ToolResult(call.id, call.name, "Done.") for call in reply.calls)
    next_message = Message("tool", results) if results else Message.user("More.")
    return await capture_request_body(
        f"{vendor}:m", build_request(Message.user("Go."), reply, next_message)
    )


def build_call_event(index, call_id, name, arguments):
    call = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return build_delta_event(tool_calls=[call])


ARGUMENTS_A, ARGUMENTS_B = '{"a":1}', '{"b":2}'


@pytest.mark.parametrize(
    "fragments",
    [
        pytest.param([(None, "x", "f", ARGUMENTS_A), (None, "y", "f", ARGUMENTS_B)], id="no index"),
        pytest.param(
            [(0, "x", "f", ARGUMENTS_A), (0, "y", "f", ""), (0, None, None, ARGUMENTS_B)],
            id="one index",
        ),
        pytest.param([(0, "x", "f", ARGUMENTS_A), (1, "x", "f", ARGUMENTS_B)], id="one id"),
        pytest.param(
            [(0, "", "f", ARGUMENTS_A), (0, "", "f", ARGUMENTS_B)], id="one index and no id"
        ),
        pytest.param(
            [(None, None, "f", ARGUMENTS_A), (None, None, "f", ARGUMENTS_B)], id="neither"
        ),
        pytest.param(
            [
                (0, "x", "f", ""),
                (1, "y", "f", ""),
                (0, None, None, ARGUMENTS_A),
                (1, None, None, ARGUMENTS_B),
            ],
            id="interleaved",
        ),
        pytest.param(
            [
                (0, "x", "f", ARGUMENTS_A[:3]),
                (0, "y", "f", ARGUMENTS_B),
                (0, "x", "f", ARGUMENTS_A[3:]),
                (0, "x", "f", ""),
            ],
            id="interleaved by id, with the name repeated",
        ),
        pytest.param(
            [
                (0, "x", "f", ARGUMENTS_A[:3]),
                (0, "x2", "", ARGUMENTS_A[3:]),
                (1, "y", "f", ""),
                (None, "", "", ARGUMENTS_B),
            ],
            id="a new id for each fragment, and a missing index",
        ),
        pytest.param([(0, "x", "f", {"a": 1}), (1, 7, "f", {"b": 2})], id="objects as arguments"),
    ],
)
async def test_parallel_calls_are_decoded_separately(fragments):
    outcome = await decode_events(
        "openai-chat", *(build_call_event(*fragment) for fragment in fragments), STOP_EVENT
    )
    calls = [(call.name, json.loads(call.arguments)) for call in outcome.message.calls]
    assert calls == [("f", {"a": 1}), ("f", {"b": 2})]


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {"total_tokens": 140, "completion_tokens_details": {"reasoning_tokens": 35}},
            Usage(100, 40, reasoning_tokens=35),
        ),
        ({"prompt_cache_hit_tokens": 64, "prompt_tokens_details": None}, Usage(100, 5, 64)),
        ({"cost": 0.1}, Usage(100, 5, cost_usd=Decimal("0.1"))),
        (
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            Usage(100, 5, cost_usd=Decimal("2.1")),
        ),
        ({"cost_in_usd_ticks": 739_000}, Usage(100, 5, cost_usd=Decimal("0.0000739"))),
        ({"cost": 0, "total_tokens": -1}, Usage(100, 5)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
    ],
)
async def test_chat_usage_is_normalized(usage, expected):
    counts = {"prompt_tokens": 100, "completion_tokens": 5} | usage
    assert (
        await decode_events("openai-chat", STOP_EVENT, {"usage": counts}, {"usage": counts})
    ).usage == expected


async def test_gemini_usage_keeps_counts_that_later_chunks_omit():
    first = {"promptTokenCount": 90, "cachedContentTokenCount": 60, "thoughtsTokenCount": 7}
    last = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"candidatesTokenCount": 3}}
    assert (await decode_events("gemini", {"usageMetadata": first}, last)).usage == Usage(
        90, 10, 60, 0, 7
    )


@pytest.mark.parametrize(
    ("vendor", "events", "expected"),
    [
        (
            "openai-chat",
            [{"choices": [{"finish_reason": "length"}]}, STOP_EVENT, b"[DONE]"],
            "length",
        ),
        (
            "openai-chat",
            [{"choices": [{"finish_reason": "error"}]}, STOP_EVENT, b"[DONE]"],
            "server",
        ),
        ("openai-chat", [STOP_EVENT, {"error": {"code": 429, "message": "Later."}}], "rate_limit"),
        ("openai-chat", [build_delta_event(refusal="No."), STOP_EVENT], "refusal"),
        ("openai-chat", [build_delta_event(content="Hi"), b"[DONE]"], None),
        (
            "openai-chat",
            [build_delta_event(content="Hi"), build_usage_event(99), b"[DONE]"],
            "stop",
        ),
        (
            "openai-chat",
            [build_delta_event(content="Hi"), build_usage_event(100), b"[DONE]"],
            "length",
        ),
        ("openai-chat", [build_delta_event(content="Hi"), build_usage_event(99)], None),
        ("openai", [{"type": "response.output_text.delta", "delta": "Hi"}, b"[DONE]"], None),
        ("anthropic", [{"type": "ping"}, b"[DONE]"], None),
        ("gemini", [{"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}, b"[DONE]"], None),
        ("openai-chat", [b"[DONE]"], None),
        (
            "openai-chat",
            [build_delta_event(content="Hi"), b'{"choices": [{"del', STOP_EVENT],
            "cut",
        ),
        ("openai-chat", [build_delta_event(content="Hi"), b"1\nevent: error", b"[DONE]"], "server"),
        ("openai", [{"type": "response.incomplete", "response": {}}], "server"),
        ("openai", [{"type": "response.completed", "response": {"status": "failed"}}], "server"),
        ("anthropic", [MESSAGE_STOP], None),
        ("anthropic", [build_usage_event(99), MESSAGE_STOP], "stop"),
        ("anthropic", [build_usage_event(100), MESSAGE_STOP], "length"),
        ("gemini", [{"promptFeedback": {"blockReason": "OTHER"}}], "content_filter"),
        ("gemini", [{"candidates": [{"finishReason": "OTHER"}]}], "server"),
        ("gemini", [b'{}\n\n{\n "error": {"code": 429, "message": "Later."}\n}'], "rate_limit"),
        (
            "anthropic",
            [
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "model_context_window_exceeded"},
                },
                {"type": "message_stop"},
            ],
            "context_overflow",
        ),
    ],
)
async def test_final_events_determine_finish_reason_or_fault(vendor, events, expected):
    outcome = await decode_events(vendor, *events)
    assert (outcome.fault.kind if outcome.fault else outcome.finish) == expected


async def test_reasoning_details_are_merged_and_returned():
    common = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    fragments = [{"text": "Let me ", "signature": ""}, {"text": "see."}, {"signature": "sig"}]
    events = [build_delta_event(reasoning_details=[common | fragment]) for fragment in fragments]
    reply = (
        await decode_events(
            "openrouter", *events, build_call_event(0, "x", "f", ARGUMENTS_A), STOP_EVENT
        )
    ).message
    assert (reply.parts[0].text, reply.parts[0].state.bound) == ("Let me see.", True)
    assistant = (await encode_follow_up("openrouter", reply))["messages"][1]
    assert assistant["reasoning_details"] == [common | {"text": "Let me see.", "signature": "sig"}]


async def test_reasoning_item_with_only_an_id_is_omitted_with_dependent_ids():
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "c",
            "name": "f",
            "arguments": ARGUMENTS_A,
        },
    ]
    reply = (
        await decode_events(
            "openai", {"type": "response.completed", "response": {"output": output}}
        )
    ).message
    call = (await encode_follow_up("openai", reply))["input"][1]
    assert call == {"type": "function_call", "call_id": "c", "name": "f", "arguments": ARGUMENTS_A}


async def test_trailing_reasoning_item_is_omitted():
    output = [
        {"type": "message", "id": "m", "phase": "commentary", "content": [{"text": "Wait."}]},
        {"type": "reasoning", "id": "rs_1", "encrypted_content": "abc"},
    ]
    reply = (
        await decode_events(
            "openai", {"type": "response.completed", "response": {"output": output}}
        )
    ).message
    items = (await encode_follow_up("openai", reply))["input"]
    assert [(item.get("role"), item.get("phase")) for item in items[1:]] == [
        ("assistant", "commentary"),
        ("user", None),
    ]


async def test_hosted_tool_blocks_are_returned_and_are_not_tool_calls():
    tool_use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    arguments = {"type": "input_json_delta", "partial_json": ARGUMENTS_A}
    outcome = await decode_events(
        "anthropic",
        {"type": "content_block_start", "index": 0, "content_block": tool_use},
        {"type": "content_block_delta", "index": 0, "delta": arguments},
        {"type": "content_block_stop", "index": 0},
    )
    assert not outcome.message.calls
    content = (await encode_follow_up("anthropic", outcome.message))["messages"][1]["content"]
    assert content == [tool_use | {"input": {"a": 1}}]
