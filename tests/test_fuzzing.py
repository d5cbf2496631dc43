"""Fuzz tests of the parsers: streams, errors, schemas, ignore rules, arguments and output."""

import json
import random
from itertools import pairwise
from math import isfinite
from typing import get_args

import pytest
from pydantic import BaseModel
from pydantic_core import to_json

from agentloop import AgentLoop, NodeInput, NodeResult, NodeSpec, Tuning, tool
from agentloop.errors import MisuseError
from agentloop.messages import Message, ToolResult
from agentloop.provider import ErrorKind, Preamble, ToolSchema
from agentloop.providers.faults import classify, parse_body
from agentloop.providers.transport.sse import EventReader
from agentloop.testing import ScriptedProvider, call
from agentloop.tools.files.gitignore import IgnoreRules
from agentloop.values.usage import Usage
from tests.providers.strict_protocols import DIALECTS
from tests.providers.strict_server import PROTOCOLS, Reply
from tests.providers.support import (
    VENDORS,
    build_request,
    build_stream_handler,
    capture_request_body,
    connect_mock,
    encode_sse,
    run_attempt,
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


TEXT_FRAGMENTS = [
    *'{}[]",:\\\n\r \0',
    *("null", "true", "-1", "1e999", "NaN", "9" * 5000, "[" * 300, "\\ud83d", "\\u0000", "é"),
    *("\n\n", "data:", "event: error", "[DONE]", "```", "```json\n"),
]
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1e300,
    "",
    "x",
    "\ud800",
    "\0",
    [],
    [1],
    [[]],
    [{}],
    {},
]


def mutate_text(text, rng):
    """Return `text` with one to three spans deleted, duplicated or replaced."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 3, 20])
        replacement = rng.choice(["", text[start:end] * 2, *rng.sample(TEXT_FRAGMENTS, 2)])
        text = text[:start] + replacement + text[end:]
    return text


def mutate_json(value, rng, replacements=EDGE_CASE_VALUES):
    """Return `value` with one nested element removed or replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(value[key], rng, replacements)
        if rng.random() < 0.1:
            del value[key]
        return value
    return rng.choice(replacements)


def split_randomly(data, rng):
    offsets = sorted(rng.choices(range(len(data) + 1), k=rng.randint(1, 12)))
    return [data[start:end] for start, end in pairwise([0, *offsets, len(data)])]


def build_valid_events(protocol):
    dialect = DIALECTS[protocol]()
    dialect.next_binding = ("", None)
    events = dialect.iter_events(Reply("Hi", [("f", '{"a": 1}')], "Hm"), Usage(9, 3), "0")
    return [b"[DONE]" if event == "[DONE]" else event for event in events]


SCHEMA = {
    "type": "object",
    "properties": {
        "tree": {"$ref": "#/$defs/node"},
        "pair": {"type": "array", "items": [{"type": "string"}, {"const": 1}]},
        "note": {"type": ["string", "null"], "description": "Any."},
    },
    "required": ["tree"],
    "allOf": [{"properties": {"size": {"enum": [1, 2]}}, "required": ["size"]}],
    "oneOf": [{"properties": {"kind": {"const": kind}}} for kind in ("a", "b")],
    "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
}


class Order(BaseModel):
    item: str
    sizes: list[int]


ORDER = '{"item": "tea", "sizes": [1, 2]}'


def test_event_reader_matches_reference_parser_for_any_split():
    def parse_with_reference(data):
        events, lines = [], []
        for line in data.splitlines():
            if line.startswith(b"data:"):
                lines.append(line[5:].strip())
            elif not line and lines:
                events.append(lines)
                lines = []
        return events

    rng = random.Random(1)
    fragments = [
        b"data:",
        b"data: 1",
        b"\n",
        b"\n",
        b"\r",
        b"\r\n",
        b": hi",
        b"id: 1",
        b"x",
        b"\xff",
    ]
    for _ in range(3000):
        data, reader = b"".join(rng.choices(fragments, k=20)) + b"\n", EventReader()
        events = [
            event for block in split_randomly(data, rng) for event in reader.feed_block(block)
        ]
        assert [
            [*map(bytes.strip, event.split(b"\n"))] for event in events
        ] == parse_with_reference(data), data


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_mutated_stream_yields_fault_or_serializable_and_encodable_reply(protocol):
    rng, valid_events, outcome_kinds = random.Random(protocol), build_valid_events(protocol), set()
    provider = connect_mock(
        f"{VENDORS[protocol]}:m", lambda request: build_stream_handler(*blocks)(request)
    )
    for trial in range(1200):
        index = rng.randrange(len(valid_events))
        if trial % 3:
            data = encode_sse(
                *valid_events[:index],
                mutate_json(valid_events[index], rng),
                *valid_events[index + 1 :],
            )
        else:
            data = mutate_text(encode_sse(*valid_events).decode(), rng).encode()
        blocks = split_randomly(data, rng)
        outcome = await run_attempt(provider)
        assert to_json(outcome), data
        assert outcome.usage is None or outcome.usage.total_tokens < 2**63
        outcome_kinds.add(outcome.fault.kind if outcome.fault else outcome.finish)
        calls = outcome.message.calls
        if (
            outcome.finish
            and not outcome.fault
            and [tool_call.arguments for tool_call in calls] == ['{"a": 1}']
        ):
            blocks, results = [], Message("tool", (ToolResult(calls[0].id, "f", "Done."),))
            await run_attempt(
                provider, build_request(Message.user("Hello"), outcome.message, results)
            )
    assert {"stop", "bad_response", "cut"} <= outcome_kinds


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_stream_truncated_at_any_byte_never_finishes_with_partial_reply(protocol):
    data = encode_sse(*build_valid_events(protocol))
    provider = connect_mock(
        f"{VENDORS[protocol]}:m", lambda request: build_stream_handler(block)(request)
    )
    block = data
    complete_message = (await run_attempt(provider)).message
    for end in range(0, len(data), 7):
        for block in (data[:end], data[:end] + b"\n\ndata: [DONE]\n\n"):
            outcome = await run_attempt(provider)
            assert outcome.fault or not outcome.finish or outcome.message == complete_message, block


def test_mutated_error_yields_valid_kind_and_serializable_values():
    errors = [
        {"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum", "code": 400}},
        {
            "error": {
                "code": 429,
                "details": [{"retryDelay": "14s", "violations": [{"quotaId": "x"}]}],
            }
        },
        {"detail": [{"loc": ["body", "max_tokens"], "msg": "should be at most 8192"}]},
        {"message": "maxOutputTokens must be from 1 to 8193 (exclusive). Try again in 1.5s"},
    ]
    retry_after_values = ["7", "Wed, 21 Oct 2099 07:28:00 GMT", "21 Oct 99 07:28 -0800", "inf"]
    rng, kinds = random.Random(2), set()
    for _ in range(2000):
        error = rng.choice(errors)
        text = rng.choice(
            [mutate_text(json.dumps(error), rng), json.dumps(mutate_json(error, rng))]
        )
        headers = {
            "retry-after": mutate_text(rng.choice(retry_after_values), rng).replace("9" * 4970, "")
        }
        fault = classify(parse_body(text.encode()), rng.choice([None, 400, 429, 500]), headers)
        kinds.add(fault.kind)
        assert all(n is None or 0 < n < 2**63 for n in (fault.limit, fault.input_tokens)), text
        assert fault.retry_after is None or (isfinite(fault.retry_after) and fault.retry_after > 0)
    assert {"context_overflow", "cap_too_large", "rate_limit"} <= kinds <= set(get_args(ErrorKind))


@pytest.mark.parametrize("model", ["openai:gpt-5", "gemini:gemini-3-flash"])
async def test_mutated_tool_schema_is_sent_or_rejected_with_tool_name(model):
    replacements = [
        *EDGE_CASE_VALUES,
        "#",
        "#/allOf/0",
        "#/required",
        {"$ref": "#"},
        {"$ref": "#/properties/pair"},
    ]
    rng, rejected_count = random.Random(model), 0
    for _ in range(700):
        schema = mutate_json(mutate_json(SCHEMA, rng, replacements), rng, replacements)
        if not isinstance(schema, dict):
            continue
        request = build_request(tools=(ToolSchema("mutated", "", schema),))
        try:
            body = await capture_request_body(model, request)
        except MisuseError as error:
            assert "'mutated'" in str(error) or "must be JSON" in str(error)
            rejected_count += 1
        else:
            [sent_tool] = body["tools"][0].get("functionDeclarations") or body["tools"]
            assert (sent_tool.get("parameters") or sent_tool["parametersJsonSchema"])[
                "type"
            ] == "object"
    assert 0 < rejected_count < 400


async def test_mutated_output_schema_does_not_raise():
    rng, provider = random.Random(3), connect_mock("openai:gpt-5", None, context_window=9000)
    simple_schema = {key: SCHEMA[key] for key in ("type", "required", "allOf")}
    for _ in range(700):
        if isinstance(
            schema := mutate_json(rng.choice([SCHEMA, simple_schema]), rng, EDGE_CASE_VALUES[:8]),
            dict,
        ):
            assert (await provider.describe(Preamble(output_schema=schema))).context_window == 9000


def test_malformed_ignore_rule_does_not_affect_other_rules(tmp_path):
    rng = random.Random(4)
    fragments = [*"*?[]!^-\\/{}(),.|+$&~#: aé\t\r\0", "**", "[:alpha:]", "[:no:]", "\udcff"]
    for _ in range(400):
        rules = ["".join(rng.choices(fragments, k=rng.randint(1, 9))) for _ in range(4)]
        text = "\n".join([*rules, "*.log", "!keep.log"])
        (tmp_path / ".gitignore").write_text(text, errors="surrogateescape")
        ignore_rules = IgnoreRules().add_file(str(tmp_path))
        assert ignore_rules.is_ignored(f"{tmp_path}/a/b.log", is_directory=False), rules
        assert not ignore_rules.is_ignored(f"{tmp_path}/keep.log", is_directory=False), rules


async def test_tool_executes_only_with_valid_unmodified_arguments():
    @tool
    async def order(item: str, sizes: list[int]) -> str:
        return json.dumps([item, sizes])

    rng, statuses = random.Random(5), set()
    spec = NodeSpec("buyer", tools=[order], detectors=())
    for _ in range(40):
        texts = [mutate_text(ORDER, rng) for _ in range(20)]
        model = ScriptedProvider([[call("order", text) for text in texts], "Done."])
        result = await AgentLoop(model).run_node(NodeInput(spec, "Buy tea."))
        assert NodeResult.from_json(result.to_json()).unwrap() == "Done."
        for text, receipt in zip(texts, result.receipts, strict=True):
            statuses.add(receipt.status)
            if receipt.status == "ok":
                assert json.loads(receipt.result)[1] == json.loads(text, strict=False)["sizes"]
    assert "ok" in statuses and len(statuses) == 2


async def test_run_completes_only_with_output_present_in_reply():
    rng, kinds = random.Random(6), set()
    spec, tuning = NodeSpec("buyer", output=Order), Tuning(corrections=0)
    for _ in range(500):
        text = mutate_text(rng.choice([ORDER, f"Here:\n```json\n{ORDER}\n```"]), rng)
        loop = AgentLoop(ScriptedProvider([text]), tuning=tuning)
        result = await loop.run_node(NodeInput(spec, "Order tea."))
        kinds.add(result.termination.kind)
        assert NodeResult.from_json(result.to_json(), Order).output == result.output
        if result.output:
            start = text.rindex("{", 0, text.index('"item"'))
            parsed_reply, _ = json.JSONDecoder(strict=False).raw_decode(text, start)
            assert result.output.sizes == parsed_reply["sizes"], text
    assert kinds == {"completed", "invalid_output"}
