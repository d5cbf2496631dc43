"""Arguments that have the wrong JSON type, for typed functions and for external schemas."""

import json
from dataclasses import replace
from datetime import date
from typing import Annotated, Any, Literal

import pytest
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictBool, StrictInt
from pydantic_core import to_jsonable_python

from agentloop import Tool, tool
from agentloop.testing import call
from tests.kernel.support import run_script


class Line(BaseModel):
    sku: str
    tags: list[str] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    age: str


class Dog(BaseModel):
    kind: Literal["dog"]
    age: list[int]


def create_tools(annotation):
    """Return a typed tool with the parameter `value`, and a tool that has only its schema."""

    def run(value: annotation): ...

    typed_tool = tool(run)
    return typed_tool, Tool("run", "", typed_tool.parameters, run)


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (list[int], '"[1, 2]"', [1, 2]),
        (list[str], json.dumps(json.dumps('["a"]')), ["a"]),
        (dict[str, list[str]] | None, '{"a": "[1]"}', {"a": ["1"]}),
        (tuple[str, list[int]], '[1, "[2]"]', ["1", [2]]),
        (
            list[Line],
            json.dumps(json.dumps([json.dumps({"sku": 7, "tags": '["a"]'})])),
            [{"sku": "7", "tags": ["a"]}],
        ),
        (Cat | Dog, '{"kind": "cat", "age": 3}', {"kind": "cat", "age": "3"}),
        (
            Annotated[Cat | Dog, Field(discriminator="kind")],
            json.dumps('{"kind": "dog", "age": "[3]"}'),
            {"kind": "dog", "age": [3]},
        ),
        (str, "90210", "90210"),
        (str, "3.10", "3.10"),
        (list[str], '"[3.10, 12345678901234567890.5]"', ["3.10", "12345678901234567890.5"]),
        (list[str], r'"[\"\\u0000\"]"', ["\ufffd"]),
        (Literal["1", "2"], "2", "2"),
        (Literal[1, 2], '"2"', 2),
        (Literal["true", "auto"], "true", "true"),
        (StrictInt, '"5"', 5),
        (StrictBool, '"False"', False),
        (float, '"2.5"', 2.5),
        (date | None, '"null"', None),
        (Literal["all"] | list[str], '"[\\"a\\"]"', ["a"]),
        (list[int] | list[str], '"[\\"1\\"]"', ["1"]),
        # These are valid as sent.
        (str, '"[1]"', "[1]"),
        (str | list[int], '"[1]"', "[1]"),
        (str | None, '"null"', "null"),
        (str | int, '"1"', "1"),
        (str | float, "1.5", 1.5),
        (Any, '"{}"', "{}"),
        (dict[str, Any], '"{\\"a\\": \\"[1]\\"}"', {"a": "[1]"}),
    ],
)
def test_value_with_one_meaning_is_accepted(annotation, sent, expected):
    for run in create_tools(annotation):
        value = run.parse(f'{{"value": {sent}}}')["value"]
        assert repr(to_jsonable_python(value)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (list[str], '["a", "b'),
        (list[str], "a, b"),
        (list[str], "{}"),
        (list[float], "[NaN]"),
        (list[Any], "[" * 70 + "]" * 70),
        (Line, '{"sku": "a"} and more'),
        (str, True),
        (str, None),
        (str, {"a": 1}),
        (int, "1.5"),
        (float, "1e999"),
        (Literal["1"], 2),
        (dict[str, int], {"a": None}),
        (tuple[str, str] | tuple[StrictInt, StrictInt], [1, "2"]),
    ],
)
def test_ambiguous_or_malformed_value_is_not_coerced(annotation, sent):
    typed_tool, schema_tool = create_tools(annotation)
    text = json.dumps({"value": sent})
    with pytest.raises(ValueError, match="value"):
        typed_tool.parse(text)
    assert schema_tool.parse(text) == {"value": sent}


def test_error_names_the_invalid_member_of_a_decoded_string():
    with pytest.raises(ValueError, match=r"value\.sku\s+Field required"):
        create_tools(Line)[0].parse('{"value": "{}"}')


def test_null_is_an_absent_value_unless_the_type_allows_it():
    @tool
    def order(line: Line, count: int = 1, limit: int = 2, note: str | None = "none"): ...

    text = '{"line": {"sku": "a", "tags": null}, "count": null, "limit": "null", "note": null}'
    assert order.parse(text) == {"line": Line(sku="a"), "count": 1, "limit": 2, "note": None}
    schema_tool = Tool("order", "", order.parameters, print)
    assert schema_tool.parse(text) == {"line": {"sku": "a"}, "note": None}


def test_value_that_a_validator_accepts_is_not_coerced_along_with_another():
    @tool
    def run(words: Annotated[list[str], BeforeValidator(str.split)], code: str): ...

    assert run.parse('{"words": "[1, 2]", "code": 1}') == {"words": ["[1,", "2]"], "code": "1"}


def test_parser_decodes_arguments_that_are_a_json_string():
    for run in create_tools(int):
        assert run.parse(json.dumps('{"value": 1}')) == {"value": 1}
        with pytest.raises(ValueError, match="object"):
            run.parse(json.dumps('{"value": 1'))


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        ({"type": ["array", "null"], "items": [{"type": "string"}]}, "[1, 2]", ["1", 2]),
        ({"type": "integer", "nullable": True}, None, None),
        ({"allOf": [{"type": "integer"}], "nullable": True}, None, None),
        ({"allOf": [{"$ref": "#/definitions/a~1b/0"}]}, "true", True),
        (
            {"patternProperties": {"a": {}}, "additionalProperties": {"type": "string"}},
            {"a": 1},
            {"a": 1},
        ),
        ({"$ref": "#/properties/value"}, "1", "1"),
        ({"$ref": "#/missing/key"}, "1", "1"),
        ({"$ref": "other.json#/definitions/a~1b/0"}, "true", "true"),
        ({"type": "any", "properties": [], "required": True, "anyOf": 1}, "1", "1"),
        (True, "1", "1"),
    ],
)
def test_external_schema_dialects(schema, sent, expected):
    parameters = {"properties": {"value": schema}, "definitions": {"a/b": [{"type": "boolean"}]}}
    run = replace(Tool("run", "", {"type": "object"}, print), parameters=parameters)
    assert run.parse(json.dumps({"value": sent})) == {"value": expected}


def test_deeply_nested_recursive_union_is_coerced():
    properties = {"next": {"$ref": "#"}, "name": {"type": "string"}}
    schema = {"anyOf": [{"properties": properties, "required": [key]} for key in properties]}
    run = Tool("run", "", schema, print)
    sent, expected = ('{"next": ' * 50 + f'{{"name": {name}}}' + "}" * 50 for name in (1, '"1"'))
    assert run.parse(sent) == json.loads(expected)


@pytest.mark.parametrize("alias", ["from", AliasChoices("from", "origin")])
async def test_policy_and_function_receive_the_coerced_values(alias):
    received = []

    async def copy(paths: list[str], source: str = Field(validation_alias=alias)):
        received.append({"paths": paths, "from": source})

    async def record_arguments(**arguments):
        received.append(arguments)

    def allow_call(pending):
        received.append(pending.arguments)
        return "allow"

    tools = [tool(copy), Tool("external", "", tool(copy).parameters, record_arguments)]
    calls = [call(name, {"paths": '["a"]', "from": 7}) for name in ("copy", "external")]
    await run_script([calls, "Done."], tools=tools, policy=allow_call)
    assert received == [{"paths": ["a"], "from": "7"}] * 4
