"""Recorded requests of four protocols, converted to messages, with their billed input tokens."""

import json
import zlib
from typing import NamedTuple

from agentloop.context import Size
from agentloop.kernel.tokens.estimator import estimate_message, estimate_request_overhead, sum_sizes
from agentloop.kernel.tokens.text import estimate_text
from agentloop.messages import Message, Text, ToolCall, ToolResult
from agentloop.provider import ToolSchema
from agentloop.util.serialization import dump_canonical_json


class Record(NamedTuple):
    source: str
    model: str
    preamble: str
    tools: list
    messages: list
    billed_tokens: int

    @property
    def is_held_out(self):
        return zlib.crc32(self.source.encode()) % 2 == 1

    def estimate_size(self):
        fixed_sizes = [
            estimate_request_overhead(self.tools, self.model),
            estimate_text(self.preamble, self.model),
        ]
        return sum_sizes(
            fixed_sizes + [estimate_message(message, self.model) for message in self.messages]
        )

    def estimate_size_after(self, previous):
        new_sizes = [
            estimate_message(message, self.model)
            for message in self.messages[len(previous.messages) :]
        ]
        return sum_sizes([Size(previous.billed_tokens, previous.billed_tokens), *new_sizes])

    def is_extension_of(self, other):
        prefix_length = len(other.messages)
        return (
            self[:4] == other[:4]
            and prefix_length < len(self.messages)
            and self.messages[:prefix_length] == other.messages
        )


def serialize_value(value):
    return value if isinstance(value, str) else dump_canonical_json(value)


def parse_parts(item):
    """Return the message parts in a content value, block or message of any protocol."""
    if not item:
        return []
    if isinstance(item, str):
        return [Text(item)]
    if isinstance(item, list):
        return [part for element in item for part in parse_parts(element)]
    kind = item.get("type")
    call = item.get("function") or item.get("functionCall")
    if call or kind in ("tool_use", "function_call"):
        call = call or item
        arguments = call.get("arguments") or call.get("args") or call.get("input") or {}
        return [ToolCall("", call["name"], serialize_value(arguments))]
    if "functionResponse" in item:
        return [ToolResult("", "", serialize_value(item["functionResponse"]["response"]))]
    if kind in ("tool_result", "function_call_output") or item.get("role") == "tool":
        return [ToolResult("", "", extract_text(item.get("content") or item.get("output")))]
    return parse_parts([item.get(key) for key in ("text", "content", "parts", "tool_calls")])


def extract_text(item):
    return "".join(part.text for part in parse_parts(item))


def iter_tool_schemas(tools):
    for tool in [tools] if isinstance(tools, dict) else tools or ():
        declarations = tool.get("functionDeclarations") or tool.get("function_declarations")
        for declaration in declarations or [tool.get("function", tool)]:
            parameter_schemas = [
                value
                for key, value in declaration.items()
                if key.startswith(("parameters", "input_schema"))
            ]
            yield ToolSchema(
                declaration.get("name", ""),
                declaration.get("description") or "",
                *parameter_schemas[:1] or [{}],
            )


def extract_output_schema(request):
    settings = request.get("generationConfig") or {}
    output_configs = [request.get(key) or {} for key in ("text", "output_config")]
    candidates = [request.get("response_format"), request.get("output_format")]
    candidates += [container.get("format") for container in output_configs]
    candidates += [value for key, value in settings.items() if "schema" in key.lower()]
    return "".join(dump_canonical_json(schema) for schema in candidates if schema)


def parse_record(metadata, request, billed_tokens):
    items = request.get("messages") or request.get("contents") or request.get("input") or []
    system = [request.get(key) for key in ("system", "instructions", "systemInstruction")]
    return Record(
        metadata["source"]["path"],
        f"{metadata['vendor']}:{metadata['model']}",
        extract_text(system) + extract_output_schema(request),
        list(iter_tool_schemas(request.get("tools"))),
        [
            Message("user", tuple(parse_parts(item)))
            for item in ([items] if type(items) is str else items)
        ],
        billed_tokens,
    )


def load_records(wire_directory):
    """Return the recorded requests, except those with reasoning, whose size was not recorded."""
    lines = map(json.loads, (wire_directory / "estimates.jsonl").read_text().splitlines())
    return [
        parse_record(line, line["request"], line["input_tokens"])
        for line in lines
        if not line["carries_reasoning"]
    ]


def iter_consecutive_records(wire_directory):
    """Yield held-out `(request, previous request)` pairs with no reasoning between them."""
    records = [record for record in load_records(wire_directory) if record.is_held_out]
    for record in records:
        if predecessors := [other for other in records if record.is_extension_of(other)]:
            yield record, max(predecessors, key=lambda other: len(other.messages))
    for path in sorted(wire_directory.glob("conversations/*/*.json")):
        conversation = json.loads(path.read_text())
        usages = {n: (conversation.get(f"expect_{n}") or {}).get("usage") for n in (2, 1)}
        if all(usages.values()) and not conversation["reasoning_sent_back_at"]:
            yield tuple(
                parse_record(conversation, conversation[f"request_{n}"], usage["input_tokens"])
                for n, usage in usages.items()
            )
