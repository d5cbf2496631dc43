"""Calls that resemble restatements but are distinct, and statements that conflict."""

import json

import pytest

from tests.providers.protocols.test_streams import (
    STOP_EVENT,
    build_call_event,
    build_delta_event,
    decode_events,
)

A, B, INVALID = {"a": 1}, {"b": 2}, None


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def decode_calls(vendor, *events):
    def parse_arguments(text):
        try:
            return json.loads(text or "{}")
        except ValueError:
            return INVALID

    outcome = await decode_events(vendor, *events)
    assert (outcome.fault, outcome.finish) == (None, "stop")
    return [(call.name, parse_arguments(call.arguments)) for call in outcome.message.calls]


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([(0, None, "f", A), (1, None, "f", A)], [("f", A), ("f", A)]),
        ([(0, "x", "f", A), (0, "y", "f", A)], [("f", A), ("f", A)]),
        ([(0, "x", "f", A), (0, "x", "g", B)], [("f", A), ("g", B)]),
        ([(0, "x", "f", A), (0, "x", "f", A | B)], [("f", INVALID)]),
        ([(0, "x", "f", A), (0, None, None, B)], [("f", INVALID)]),
        ([(0, "x", "f", ""), (0, "y", None, ""), (0, "z", None, A)], [("f", A)]),
        ([(0, "x", "f", ""), (0, "y", "f", A)], [("f", A)]),
        ([(0, "x", "f", A), (0, "y", None, ""), (0, None, "f", A)], [("f", A), ("f", A)]),
        ([(0, "x", "f", '{"a"'), (1, None, None, ":1}")], [("f", A)]),
        ([(0, None, None, None), (1, "x", "f", A)], [("f", A)]),
    ],
)
async def test_chat_deltas_are_assigned_to_their_calls(deltas, expected):
    events = [build_call_event(*delta) for delta in deltas]
    assert await decode_calls("openai-chat", *events, STOP_EVENT) == expected


async def test_identical_chat_calls_in_one_event_are_distinct():
    event = build_delta_event(tool_calls=[{"function": {"name": "f", "arguments": A}}] * 2)
    assert await decode_calls("openai-chat", event, event, STOP_EVENT) == [("f", A)] * 2


@pytest.mark.parametrize("mirror", ["none", "same event", "later event"])
async def test_legacy_function_call_is_one_call(mirror):
    functions = [{"name": "f", "arguments": ""}, {"arguments": '{"a"'}, {"arguments": ":1}"}]
    events = [
        build_delta_event(
            function_call=function,
            tool_calls=[{"index": 0, "function": function}] if mirror == "same event" else None,
        )
        for function in functions
    ]
    events += [build_call_event(0, "x", "f", A)] * (mirror == "later event")
    assert await decode_calls("openai-chat", *events, STOP_EVENT) == [("f", A)]


@pytest.mark.parametrize(
    ("streamed", "final", "expected"),
    [
        ([("x", A)], [("y", B)], [A, B]),
        ([("x", A)], [("y", B), ("z", A)], [A, B]),
        ([("x", A)], [("x", A), ("y", A)], [A, A]),
        ([("x", A), ("x", B)], [("x", B)], [A, B]),
        ([("x", A)], [("x", "")], [A]),
        ([("x", A)], [("y", "")], [A]),
        ([("", A), ("", A)], [("", A), ("", A)], [A, A]),
    ],
)
async def test_final_response_is_matched_with_streamed_calls(streamed, final, expected):
    def build_item(call_id, arguments):
        return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": arguments}

    events = [
        {"type": "response.output_item.done", "output_index": index, "item": build_item(*call)}
        for index, call in enumerate(streamed)
    ]
    response = {"output": [build_item(*call) for call in final]}
    calls = await decode_calls(
        "openai", *events, {"type": "response.completed", "response": response}
    )
    assert calls == [("f", arguments) for arguments in expected]


def build_partial_call(*entries, **fields):
    return {
        "name": "f",
        "partialArgs": [{"jsonPath": path, **value} for path, value in entries],
        **fields,
    }


ONE, CALL_A = {"numberValue": 1}, {"name": "f", "args": A}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([[CALL_A, CALL_A]], [A, A]),
        ([[CALL_A, CALL_A], [CALL_A, CALL_A]], [A, A]),
        ([[CALL_A], [CALL_A, CALL_A]], [A, A]),
        ([[CALL_A | {"id": "x"}], [CALL_A | {"id": "y"}]], [A, A]),
        ([[CALL_A | {"id": "x"}], [{"id": "x", "name": "f", "args": B}]], [A, B]),
        ([[{"name": "f", "args": {}}], [CALL_A]], [{}, A]),
        ([[CALL_A], [{"args": B}]], [INVALID]),
        ([[CALL_A], [{}]], [A]),
        (
            [[{"id": "x", "name": "f", "args": {"a": a}}] for a in (["o"], ["one", 2])],
            [{"a": ["one", 2]}],
        ),
        ([[build_partial_call(('$["a"]', ONE))]], [A]),
        ([[build_partial_call(("$.a", {"stringValue": "x", "willContinue": True}))]], [{"a": "x"}]),
        ([[build_partial_call(("$.a", ONE), willContinue=True)]], [INVALID]),
        ([[build_partial_call(("$.a", ONE), ("$.a", {"numberValue": 2}))]], [INVALID]),
        ([[build_partial_call(("$.a", ONE), ("$.a.b", ONE))]], [INVALID]),
        ([[build_partial_call(("$.a[9999999999]", ONE))]], [INVALID]),
        ([[build_partial_call(("$.a[*]", ONE))]], [INVALID]),
    ],
)
async def test_gemini_parts_are_assigned_to_their_calls(events, expected):
    events = [
        {"candidates": [{"content": {"parts": [{"functionCall": call} for call in calls]}}]}
        for calls in events
    ]
    calls = await decode_calls("gemini", *events, {"candidates": [{"finishReason": "STOP"}]})
    assert calls == [("f", arguments) for arguments in expected]
