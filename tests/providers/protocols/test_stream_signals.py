"""Early finish reasons, refusals, keep-alives, context edits and the identity of a response."""

import pytest

from agentloop.provider import Finish, KeepAlive, UsageChunk
from tests.providers.protocols.test_streams import (
    MESSAGE_STOP,
    STOP_EVENT,
    build_call_event,
    build_delta_event,
    build_usage_event,
    decode_events,
)
from tests.providers.support import (
    build_request,
    build_stream_handler,
    connect_mock,
    encode_sse,
    run_attempt,
)

DONE, TEXT_EVENT = b"[DONE]", build_delta_event(content="Hi")
END_TURN = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
GEMINI_STOP = {"candidates": [{"finishReason": "STOP"}]}
GEMINI_TEXT = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}
SERVER_ERROR = {"error": {"code": 500, "message": "Failed."}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def build_finish_event(reason, **fields):
    return {"choices": [{"finish_reason": reason, **fields}]}


def build_block_delta(**delta):
    return {"type": "content_block_delta", "index": 0, "delta": delta}


async def collect_chunks(vendor, *blocks):
    provider = connect_mock(f"{vendor}:m", build_stream_handler(*blocks))
    return [chunk async for chunk in provider.stream(build_request())]


@pytest.mark.parametrize(
    ("vendor", "events", "expected"),
    [
        ("openai-chat", [STOP_EVENT, TEXT_EVENT], None),
        ("openai-chat", [STOP_EVENT, TEXT_EVENT, STOP_EVENT], "stop"),
        ("openai-chat", [STOP_EVENT, TEXT_EVENT, DONE], "stop"),
        ("openai-chat", [STOP_EVENT, TEXT_EVENT, build_usage_event(100), DONE], "length"),
        ("openai-chat", [TEXT_EVENT, STOP_EVENT, build_usage_event(100), DONE], "stop"),
        ("openai-chat", [STOP_EVENT, build_call_event(0, "x", "f", '{"a":1}'), DONE], "stop"),
        ("openai-chat", [STOP_EVENT, build_call_event(0, "x", "f", ""), DONE], None),
        (
            "openai-chat",
            [STOP_EVENT, build_call_event(0, "x", "f", ""), build_usage_event(9), DONE],
            "stop",
        ),
        ("openai-chat", [TEXT_EVENT, STOP_EVENT, b'{"choices":[{"delta":{"content":"a'], "server"),
        ("openai-chat", [TEXT_EVENT, STOP_EVENT, b'{"choices":[],"usage":{"pro'], "stop"),
        ("anthropic", [END_TURN, build_block_delta(type="text_delta", text="Hi")], None),
        (
            "anthropic",
            [END_TURN, build_block_delta(type="text_delta", text="Hi"), MESSAGE_STOP],
            "stop",
        ),
        ("gemini", [GEMINI_STOP, GEMINI_TEXT], None),
        ("gemini", [GEMINI_STOP, GEMINI_TEXT, GEMINI_STOP], "stop"),
        ("gemini", [GEMINI_TEXT, GEMINI_STOP, b'{}\n\n{"error": {"code": 429}}'], "rate_limit"),
    ],
)
@pytest.mark.parametrize("is_one_block", [True, False])
async def test_finish_reason_counts_only_for_earlier_content(
    vendor, events, expected, is_one_block
):
    blocks = [encode_sse(*events)] if is_one_block else map(encode_sse, events)
    outcome = await run_attempt(connect_mock(f"{vendor}:m", build_stream_handler(*blocks)))
    assert (outcome.fault.kind if outcome.fault else outcome.finish) == expected


@pytest.mark.parametrize(
    ("vendor", "events"),
    [
        ("openai-chat", [build_delta_event(refusal="No.")]),
        ("openai-chat", [build_delta_event(refusal="No."), SERVER_ERROR]),
        ("openai-chat", [build_delta_event(content=[{"refusal": "No."}]), STOP_EVENT]),
        ("openai-chat", [*map(build_finish_event, ("length", "content_filter", "stop"))]),
        ("openai-chat", [*map(build_finish_event, ("unknown", "content_filter", "error"))]),
        ("openai-chat", [build_finish_event("content_filter: OTHER")]),
        ("openai-chat", [build_finish_event("error", native_finish_reason="PROHIBITED_CONTENT")]),
        ("openai", [{"type": "response.refusal.delta", "delta": "No."}, SERVER_ERROR]),
        (
            "openai",
            [
                {
                    "type": "response.failed",
                    "response": SERVER_ERROR | {"incomplete_details": {"reason": "content_filter"}},
                }
            ],
        ),
        (
            "anthropic",
            [{"type": "message_delta", "delta": {"stop_reason": "guardrail_intervened"}}],
        ),
        ("gemini", [{"candidates": [{"finishReason": "IMAGE_OTHER"}]}]),
        ("gemini", [{"candidates": [{"finishReason": "NO_IMAGE"}]}]),
        (
            "gemini",
            [
                {
                    "candidates": [{"finishReason": "OTHER"}],
                    "promptFeedback": {"blockReason": "OTHER"},
                }
            ],
        ),
    ],
)
async def test_refusal_outlasts_any_other_finish_reason_or_fault(vendor, events):
    assert (await decode_events(vendor, *events)).finish in ("refusal", "content_filter")


BLOCK = {"code": "misalignment_policy_violation", "message": "Stopped."}


@pytest.mark.parametrize(
    ("vendor", "events"),
    [
        ("openai-chat", [TEXT_EVENT, STOP_EVENT, {"error": BLOCK}]),
        ("openai-chat", [build_finish_event("error", error=BLOCK) | SERVER_ERROR]),
        ("openai", [{"type": "error", **BLOCK}]),
        ("openai", [{"type": "response.failed", "response": {"error": BLOCK}}]),
        ("anthropic", [{"type": "error", "error": BLOCK}]),
        ("gemini", [GEMINI_TEXT, {"error": BLOCK}]),
    ],
)
async def test_safety_block_in_a_stream_is_refused(vendor, events):
    assert (await decode_events(vendor, *events)).fault.kind == "refused"


@pytest.mark.parametrize(
    ("vendor", "block"),
    [
        ("openai-chat", b": PROCESSING\n\n"),
        ("openai-chat", b"  \n"),
        ("openai-chat", encode_sse(build_delta_event(role="assistant", content=""))),
        ("openai", encode_sse({"type": "keepalive"})),
        ("anthropic", encode_sse({"type": "ping"})),
        ("anthropic", encode_sse(build_block_delta(type="thinking_delta", thinking=""))),
        ("gemini", encode_sse({"candidates": [{"content": {"parts": [{"thought": True}]}}]})),
    ],
)
async def test_each_block_without_content_yields_a_keep_alive(vendor, block):
    assert await collect_chunks(vendor, *[block] * 3, encode_sse(DONE)) == [KeepAlive()] * 4


@pytest.mark.parametrize("edits", [[], [{"type": "clear_tool_uses_20250919"}]])
async def test_usage_reports_applied_context_edits(edits):
    event = END_TURN | {
        "usage": {"input_tokens": 9},
        "context_management": {"applied_edits": edits},
    }
    [usage] = [
        c for c in await collect_chunks("anthropic", encode_sse(event)) if type(c) is UsageChunk
    ]
    assert usage.is_context_edited == bool(edits)


async def test_usage_reports_a_compaction_item():
    response = {"output": [{"type": "compaction"}], "usage": {"input_tokens": 9}}
    chunks = await collect_chunks(
        "openai", encode_sse({"type": "response.completed", "response": response})
    )
    assert [c.is_context_edited for c in chunks if type(c) is UsageChunk] == [True]


IDENTITY = {"id": "r1", "model": "m-2027"}


@pytest.mark.parametrize(
    ("vendor", "events"),
    [
        ("openai-chat", [STOP_EVENT | IDENTITY]),
        ("openai-chat", [build_delta_event(role="assistant") | IDENTITY, STOP_EVENT]),
        ("openai-chat", [TEXT_EVENT, build_usage_event(9) | IDENTITY, DONE]),
        ("openai", [{"type": "response.completed", "response": IDENTITY}]),
        ("anthropic", [{"type": "message_start", "message": IDENTITY}, END_TURN]),
        ("gemini", [GEMINI_STOP | {"responseId": "r1", "modelVersion": "m-2027"}]),
    ],
)
async def test_finish_has_the_response_id_and_model(vendor, events):
    [finish] = [c for c in await collect_chunks(vendor, encode_sse(*events)) if type(c) is Finish]
    assert (finish.response_id, finish.response_model) == ("r1", "m-2027")
