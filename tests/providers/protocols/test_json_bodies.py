"""A server that ignores the request to stream answers with one JSON body."""

import json

import pytest

from agentloop.messages import Reasoning
from tests.providers.strict_server import PROTOCOLS
from tests.providers.support import VENDORS, build_stream_handler, connect_mock, run_attempt

TEXT = "Grüße\n\ndata: " + "x" * 70_000  # above the limit for other non-event content
ARGUMENTS = {"city": "東京"}
FUNCTION = {"name": "f", "arguments": json.dumps(ARGUMENTS)}
GEMINI_PARTS = [
    {"text": "Hm.", "thought": True},
    {"text": TEXT},
    *[{"functionCall": {"name": "f", "args": ARGUMENTS}}] * 2,
]
GEMINI_USAGE = {"usageMetadata": {"promptTokenCount": 20, "candidatesTokenCount": 7}}
BODIES = {
    "openai-chat": {
        "choices": [
            {
                "message": {
                    "reasoning_content": "Hm.",
                    "content": TEXT,
                    "tool_calls": [{"index": 0, "function": FUNCTION}] * 2,
                },
                "finish_reason": "tool_calls",
            }
        ],
        "usage": {"prompt_tokens": 20, "completion_tokens": 7},
    },
    "openai-responses": {
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "message", "content": [{"text": TEXT}]},
            *({"type": "function_call", "call_id": call_id, **FUNCTION} for call_id in "xy"),
        ],
        "usage": {"input_tokens": 20, "output_tokens": 7},
    },
    "anthropic": {
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "s"},
            {"type": "text", "text": TEXT},
            *({"type": "tool_use", "id": id, "name": "f", "input": ARGUMENTS} for id in "xy"),
        ],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 20, "output_tokens": 7},
    },
    "gemini": {
        "candidates": [{"content": {"parts": GEMINI_PARTS}, "finishReason": "STOP"}],
        **GEMINI_USAGE,
    },
}
GEMINI_ARRAY = [
    {"candidates": [{"content": {"parts": GEMINI_PARTS[:2]}}]},
    {"candidates": [{"content": {"parts": GEMINI_PARTS[2:]}, "finishReason": "STOP"}]},
    GEMINI_USAGE,
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def decode_body(protocol, text):
    data = text.encode()
    blocks = [data[offset : offset + 999] for offset in range(0, len(data), 999)]
    return run_attempt(connect_mock(f"{VENDORS[protocol]}:m", build_stream_handler(*blocks)))


@pytest.mark.parametrize(("prefix", "indent"), [("", None), ("\ufeff", 2), ("\n   \n ", 2)])
@pytest.mark.parametrize(("protocol", "body"), [*BODIES.items(), ("gemini", GEMINI_ARRAY)])
async def test_json_body_is_a_complete_reply(protocol, body, prefix, indent):
    outcome = await decode_body(
        protocol, prefix + json.dumps(body, indent=indent, ensure_ascii=False)
    )
    message, usage = outcome.message, outcome.usage
    assert (outcome.fault, outcome.finish, message.text) == (None, "stop", TEXT)
    assert [part.text for part in message.parts if isinstance(part, Reasoning)] == ["Hm."]
    assert [(c.name, json.loads(c.arguments)) for c in message.calls] == [("f", ARGUMENTS)] * 2
    assert (usage.input_tokens, usage.output_tokens) == (20, 7)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_other_json_body_is_a_fault(protocol):
    texts = [json.dumps(BODIES[protocol])[:-1], '{"data": []}', '[{"error": {"code": 429}}]']
    kinds = [(await decode_body(protocol, text)).fault.kind for text in texts]
    assert kinds == ["cut", "bad_response", "rate_limit"]


@pytest.mark.parametrize(
    ("protocol", "body", "expected"),
    [
        ("openai-chat", {"choices": [{"message": {"content": "Hi"}}]}, "stop"),
        ("openai-chat", {"choices": [{"message": {}, "finish_reason": "length"}]}, "length"),
        ("openai-chat", {"choices": [{"message": {"refusal": "No."}}]}, "refusal"),
        ("openai-chat", {"choices": [{"message": {"content": 7}}]}, "bad_response"),
        ("openai-responses", {"output": [], "status": "in_progress"}, "bad_response"),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "refusal"),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, "content_filter"),
        ("gemini", GEMINI_ARRAY[:1], None),
        ("gemini", [GEMINI_ARRAY[0], {"error": {"code": 429}}, GEMINI_ARRAY[1]], "rate_limit"),
    ],
)
async def test_json_body_determines_finish_reason_or_fault(protocol, body, expected):
    outcome = await decode_body(protocol, json.dumps(body))
    assert (outcome.fault.kind if outcome.fault else outcome.finish) == expected
