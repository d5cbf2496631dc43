"""Tests on recorded vendor traffic: streams, errors and conversations."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise, starmap, takewhile

import httpx
import pytest

from agentloop.messages import Message, Reasoning, ToolCall, ToolResult
from agentloop.providers.presets import PRESETS
from tests.conftest import WIRE_DIRECTORY
from tests.providers.support import (
    VENDORS,
    build_request,
    build_stream_handler,
    capture_request_body,
    connect_mock,
    encode_sse,
    requires_corpus,
    run_attempt,
)

pytestmark = requires_corpus


@pytest.fixture
def anyio_backend():
    return "asyncio"


def parametrize_recordings(directory):
    paths = sorted(WIRE_DIRECTORY.glob(f"{directory}/*/*.json"))
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}"
    )


def iter_splits(body, seed):
    rng = random.Random(seed)
    yield [body]
    yield body.splitlines(keepends=True)
    for split_count in (3, 40, 1500):
        offsets = sorted(rng.choices(range(len(body)), k=split_count))
        yield [body[start:end] for start, end in pairwise([0, *offsets, len(body)])]


def parse_arguments(arguments):
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return None


def summarize_outcome(outcome):
    message, finish = outcome.message, outcome.finish
    if outcome.fault or not finish:
        finish = "error"
    usage = outcome.usage
    names = ("input", "output", "cache_read", "cache_write", "reasoning")
    return {
        "text": message.text,
        "reasoning_text": "".join(
            part.text for part in message.parts if isinstance(part, Reasoning)
        ),
        "tool_calls": [
            (call.id or None, call.name, parse_arguments(call.arguments)) for call in message.calls
        ],
        "finish": "tool_calls" if finish == "stop" and message.calls else finish,
        **{f"usage.{name}_tokens": usage and getattr(usage, f"{name}_tokens") for name in names},
    }


@parametrize_recordings("streams")
async def test_recorded_stream_decodes_identically_for_any_split(path):
    record = json.loads(path.read_text())
    expected, ignored_keys = record["expect"], tuple(record.get("loose", ()))
    expected["tool_calls"] = [
        (call["id"], call["name"], call["arguments"]) for call in expected["tool_calls"]
    ]
    for blocks in iter_splits(path.with_suffix(".sse").read_bytes(), path.name):
        provider = connect_mock(f"{VENDORS[record['protocol']]}:m", build_stream_handler(*blocks))
        for key, value in summarize_outcome(await run_attempt(provider)).items():
            if key.startswith(ignored_keys):
                continue
            if key.startswith("usage."):
                assert value == (expected["usage"] and expected["usage"][key[6:]]), key
            else:
                assert value == expected[key], key


@parametrize_recordings("errors")
async def test_recorded_error_is_classified(path):
    record = json.loads(path.read_text())
    response = httpx.Response(record["status"], headers=record["headers"], text=record["body"])
    fault = (
        await run_attempt(connect_mock(f"{VENDORS[record['protocol']]}:m", lambda _: response))
    ).fault
    # The corpus has no error kind for a malformed tool call.
    kind = "bad_request" if "tool_use_failed" in record["body"] else fault.kind
    if record["status"] == 413:  # Nor has it one for a byte limit.
        assert kind == "request_too_large"
        kind = "context_overflow"
    assert (fault.kind == "bad_tool_call") == ("tool_use_failed" in record["body"])
    assert kind in (record["class"], *record.get("also_acceptable", ()))
    assert (fault.status, fault.billable) == (record["status"], False)
    assert 0 < len(fault.message) <= 1000
    assert "<html" not in fault.message


def convert_to_events(protocol, response):
    """Convert a recorded non-streaming `response` to the equivalent stream events."""
    if protocol == "openai-responses":
        return [{"type": "response.completed", "response": response}]
    if protocol == "openai-chat":
        [choice] = response["choices"]
        calls = [
            call | {"index": index} for index, call in enumerate(choice["message"]["tool_calls"])
        ]
        return [{"choices": [choice | {"delta": choice["message"] | {"tool_calls": calls}}]}]
    if protocol == "gemini":
        return [response]
    events = []
    for index, block in enumerate(response["content"]):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": response}]


ID_KEYS = ("id", "call_id", "tool_call_id", "tool_use_id")
STATE_KEYS = ("signature", "data", "encrypted_content", "thoughtSignature", "thought_signature")
TEXT_KEYS = ("name", "phase", "thinking", "reasoning_content", "reasoning", "text", "content")


def extract_values(value):
    """Return the ids, names, state and text in a history as normalized strings."""
    if isinstance(value, list):
        return [extracted for item in value for extracted in extract_values(item)]
    if not isinstance(value, dict):
        return []
    values = [
        # In the recordings, some signatures were re-encoded as URL-safe base64, and some text was
        # converted to ASCII.
        re.sub(r"[^A-Za-z0-9]", "", value[key])
        for key in (*ID_KEYS, *STATE_KEYS, *TEXT_KEYS)
        if isinstance(value.get(key), str)
    ]
    nested_keys = sorted(key for key in value if key not in ("args", "input", "response"))
    return [*filter(None, values), *extract_values([value[key] for key in nested_keys])]


def normalize_part(index, part):
    if not isinstance(part, ToolCall):
        return part
    return replace(part, id=part.id or f"new{index}", arguments=part.arguments or "{}")


def is_assistant_item(item):
    return item.get("role") in ("assistant", "model") or item.get("type") in (
        "reasoning",
        "function_call",
    )


def find_client_generated_ids(accepted_items, response):
    """Return the call ids that the recording client substituted for the vendor's."""
    ids = re.findall(r'"(?:call_)?id": "([^"]+)"', json.dumps(accepted_items))
    return extract_values([{"id": id} for id in ids if f'"{id}"'.encode() not in response])


@parametrize_recordings("conversations")
async def test_encoded_reply_contains_all_values_of_recorded_request(path):
    record = json.loads(path.read_text())
    protocol, first_response = record["protocol"], record["response_1"]
    body = (
        first_response["sse"].encode()
        if "sse" in first_response
        else encode_sse(*convert_to_events(protocol, first_response["json"]))
    )
    has_preset = protocol == "openai-chat" and record["vendor"] in PRESETS.keys() - {"openai"}
    model = f"{record['vendor'] if has_preset else VENDORS[protocol]}:{record['model']}"
    outcome = await run_attempt(connect_mock(model, build_stream_handler(body)))
    assert (outcome.fault, outcome.finish) == (None, "stop")

    field = {"openai-responses": "input", "gemini": "contents"}.get(protocol, "messages")
    added_items = record["request_2"][field][len(record["request_1"][field]) :]
    accepted_items = list(takewhile(is_assistant_item, added_items))[
        : None if field == "input" else 1
    ]
    reply = Message("assistant", tuple(starmap(normalize_part, enumerate(outcome.message.parts))))
    results = Message("tool", tuple(ToolResult(call.id, call.name, "ok") for call in reply.calls))
    history = (Message.user("Go."), reply, results if reply.calls else Message.user("More."))
    sent_history = (await capture_request_body(model, build_request(*history)))[field]

    expected_values = [
        extracted
        for extracted in dict.fromkeys(extract_values(accepted_items))
        if extracted not in find_client_generated_ids(accepted_items, body)
    ]
    assert expected_values
    assert [
        extracted
        for extracted in dict.fromkeys(extract_values(sent_history[1:]))
        if extracted in expected_values
    ] == expected_values
