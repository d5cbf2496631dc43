"""Conversion of tool and output schemas to what each vendor accepts."""

import json

import pytest
from pydantic import TypeAdapter

from agentloop.errors import MisuseError
from agentloop.provider import Preamble, ToolSchema
from agentloop.providers.protocols import schemas
from tests.providers.protocols.sample_schemas import TOOLS, Tree, Trip
from tests.providers.support import build_request, capture_request_body, connect_mock


def build_exponential_schema(levels):
    def build_level(level):
        return {"properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "ab"}}

    return build_level(-1) | {
        "$defs": {str(level): build_level(level) for level in range(levels)} | {str(levels): {}}
    }


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("model", "tools", "output", "is_enforced"),
    [
        ("openai:gpt-4o", TOOLS, Trip, True),
        ("openai:gpt-4o", (), Tree, False),
        ("openai:gpt-4o", (), dict[str, int], False),
        ("openai:gpt-4o", (), list[int], False),
        ("openai:gpt-4-turbo", (), Trip, False),
        ("anthropic:claude-sonnet-4-0", (), Trip, False),
        ("gemini:gemini-2.5-flash", (), Trip, True),
        ("gemini:gemini-2.5-flash", TOOLS, Trip, False),
        ("llamacpp:m", (), Trip, True),
        ("llamacpp:m", TOOLS, Trip, False),
        ("deepseek:deepseek-chat", (), Trip, False),
    ],
)
async def test_output_schema_is_enforced_by_server_only_where_supported(
    model, tools, output, is_enforced
):
    request = build_request(tools=tools, output_schema=TypeAdapter(output).json_schema())
    body_json = json.dumps(await capture_request_body(model, request))
    assert ("json_schema" in body_json or "responseJsonSchema" in body_json) is is_enforced


def test_strict_schema_is_closed_and_self_contained():
    city_schema = schemas.to_strict_schema(Trip.model_json_schema())["properties"]["stops"]["items"]
    assert city_schema == {
        "type": "object",
        "properties": {
            "kind": {"type": "string", "enum": ["city"]},
            "name": {"type": "string"},
            "height": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        },
        "required": ["kind", "name", "height"],
        "additionalProperties": False,
    }


def test_gemini_schema_keeps_every_property():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"a/b": {"type": "string", "pattern": "x+"}},
        "allOf": [{"properties": {"const": {"$ref": "#/definitions/a~1b"}}, "required": ["const"]}],
        "properties": {
            "pattern": {"type": ["integer", "null"], "exclusiveMinimum": 0, "description": "N."},
            "tags": {"type": "array"},
            "self": {"$ref": "#"},
            "anything": True,
        },
        "required": ["undefined"],
    }
    converted = schemas.to_gemini_schema(schema)
    assert converted["properties"].pop("self")["type"] == "object"
    assert converted == {
        "type": "object",
        "properties": {
            "const": {"type": "string"},
            "pattern": {"description": "N.", "anyOf": [{"type": "integer"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {}},
            "anything": {},
        },
        "required": ["const"],
    }


def test_root_union_is_merged_into_one_object():
    variants = [
        {"properties": {"by": {"const": by}, by: {"type": "string"}}} for by in ("id", "url")
    ]
    schema = schemas.to_tool_schema({"oneOf": variants})
    assert (set(schema), set(schema["properties"])) == ({"type", "properties"}, {"by", "id", "url"})


@pytest.mark.parametrize(
    ("vendor", "name", "schema", "cause"),
    [
        ("openai", "unusual", {"properties": {"a": {"$ref": "other.json"}}}, "other.json"),
        ("openai-chat", "unusual", {"properties": {"a": {"$ref": "#/$defs/Gone"}}}, "Gone"),
        ("anthropic", "unusual", {"type": "string"}, "an object"),
        ("anthropic", "unusual", {"properties": ["a"]}, "list under 'properties'"),
        ("gemini", "unusual", build_exponential_schema(40), "expands"),
        ("gemini", "1unusual", {}, "to match"),
        ("openai", "unusual.name", {}, "to match"),
    ],
)
async def test_unsupported_tool_error_includes_tool_name(vendor, name, schema, cause):
    preamble = Preamble(tools=(*TOOLS, ToolSchema(name, "", schema)))
    with pytest.raises(MisuseError, match=f"tool '{name}'.*{cause}"):
        await connect_mock(f"{vendor}:m", None).describe(preamble)
