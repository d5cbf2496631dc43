"""The forms of annotation that a tool's parameters can have, deferred and as strings."""

import __future__

import sys
from types import ModuleType

import pytest

from agentloop import MisuseError

PRELUDE = """
from dataclasses import dataclass
from datetime import date
from typing import *

from pydantic import BaseModel, Field
from typing_extensions import Doc

import agentloop
from agentloop import ToolContext, tool

type AppContext = ToolContext[CheckerOnly]
type GenericContext[Deps] = ToolContext[Deps]
type NestedContext = GenericContext[int] | None
type Maybe[T] = T | None
type Cents = Annotated[int, "In cents."]
type Broken = list[CheckerOnly]
type Tree = int | list[Tree]

class Holder(BaseModel):
    value: CheckerOnly
"""


@pytest.fixture(params=[0, __future__.annotations.compiler_flag], ids=["deferred", "strings"])
def define_tool(request, monkeypatch):
    """Return a function that executes source in a new module, and returns its `run`."""

    def execute_source(source):
        module = ModuleType("user_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(PRELUDE + source, "user_module.py", "exec", request.param), vars(module))
        return module.run

    return execute_source


@pytest.mark.parametrize(
    "annotation",
    [
        "ToolContext",
        "agentloop.ToolContext[CheckerOnly]",
        "'ToolContext[checker_only.Deps]'",
        "ToolContext[CheckerOnly] | None",
        "Optional[ToolContext[CheckerOnly]]",
        "Annotated[ToolContext[CheckerOnly] | None, 'The context.']",
        "AppContext",
        "GenericContext[CheckerOnly]",
        "NestedContext",
        "Maybe[Maybe[AppContext]]",
    ],
)
def test_context_parameter_is_recognized(define_tool, annotation):
    run = define_tool(f"@tool\ndef run(key: str, context: {annotation}) -> CheckerOnly: ...")
    assert (run.context_parameter, list(run.parameters["properties"])) == ("context", ["key"])


@pytest.mark.parametrize(
    "annotation",
    [
        "ToolContext[int]",
        "None | ToolContext",
        "Optional[ToolContext[int]]",
        "agentloop.ToolContext[int] | None",
        "Annotated[ToolContext, 1]",
    ],
)
def test_context_type_can_be_imported_only_for_checkers(define_tool, annotation):
    run = define_tool(f"del ToolContext, agentloop\n@tool\ndef run(context: {annotation}): ...")
    assert (run.context_parameter, run.parameters["properties"]) == ("context", {})


@pytest.mark.parametrize(
    "annotation",
    [
        "CheckerOnly",
        "list[CheckerOnly] | None",
        "checker_only.Row",
        "Broken",
        "Holder",
        "agentloop.Missing",
        "agentloop.AgentLoop",
        "Callable[[], int]",
        "list[ToolContext]",
        "'not a type'",
        "ClassVar[int]",
        "Annotated[str, Field(pattern='(')]",
    ],
)
def test_unusable_annotation_error_names_the_parameter(define_tool, annotation):
    with pytest.raises(MisuseError, match="'second'") as exc_info:
        define_tool(f"@tool\ndef run(first: int, second: {annotation}, third: str): ...")
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize(
    "declaration",
    [
        "Annotated[int, 'In cents.']",
        "Annotated[int, Doc('In cents.'), Field(gt=0)]",
        "Annotated[int, 'In cents.'] | None = None",
        "Annotated[Cents, 7]",
        "Maybe[Cents]",
        "Annotated[Annotated[int, 'An amount.'], 'In cents.']",
        "Annotated[int, Field(description='In cents.'), 'An amount.']",
        "int = Field(description='In cents.')",
    ],
)
def test_description_is_read_from_the_annotation(define_tool, declaration):
    run = define_tool(f"@tool\ndef run(amount: {declaration}): ...")
    assert run.parameters["properties"]["amount"]["description"] == "In cents."
    assert run.parse('{"amount": 5}') == {"amount": 5}


def test_types_can_be_local_to_the_enclosing_function(define_tool):
    run = define_tool("""
def create_tool():
    max_count = 1
    class Size(BaseModel):
        width: int
    @dataclass
    class Box:
        size: Size
    @tool(read_only=True)
    def pack(boxes: Annotated[list[Box], Field(max_length=max_count)]): return pack
    return pack
run = create_tool()
""")
    assert run.parse('{"boxes": [{"size": {"width": 2}}]}')["boxes"][0].size.width == 2
    assert run.parameters["properties"]["boxes"]["maxItems"] == 1


def test_local_type_is_found_in_the_closure_after_its_function_has_returned(define_tool):
    run = define_tool("""
def create_function():
    class Size(BaseModel):
        width: int
    def pack(size: Size): return isinstance(size, Size)
    return pack
run = tool(create_function())
""")
    assert run(**run.parse('{"size": {"width": 2}}')) is True


@pytest.mark.parametrize(("decorator", "wrapper"), [("@tool", ""), ("", "tool")])
def test_method_annotations_can_use_class_attributes(define_tool, decorator, wrapper):
    run = define_tool(f"""
class Shop[T: int]:
    class Item(BaseModel):
        name: str
    {decorator}
    def add(self, item: Item, count: T): return item.name * count
run = {wrapper}(Shop().add)
""")
    assert run(**run.parse('{"item": {"name": "a"}, "count": "2"}')) == "aa"


def test_generic_functions_and_recursive_aliases_are_validated(define_tool):
    run = define_tool("@tool\ndef run[T: (int, date), U](key: T, items: list[U], tree: Tree): ...")
    arguments = run.parse('{"key": 1, "items": ["a", 2], "tree": [1, ["2"]]}')
    assert arguments == {"key": 1, "items": ["a", 2], "tree": [1, [2]]}
    with pytest.raises(ValueError, match="key"):
        run.parse('{"key": "x", "items": [], "tree": 1}')


def test_unpacked_typed_dict_keys_are_parameters(define_tool):
    run = define_tool("""
class Paging[T](TypedDict, total=False):
    cursor: Required[T]
    skipped: ReadOnly[list[T]]
    limit: Annotated[NotRequired[int], "At most this many."]
@tool
def run(query: str, **options: Unpack[Paging[int]]): return options
""")
    assert run.parameters["required"] == ["query", "cursor"]
    assert run.parameters["properties"]["limit"] == {
        "type": "integer",
        "description": "At most this many.",
    }
    arguments = run.parse('{"query": "q", "cursor": "3", "skipped": ["1"], "limit": null}')
    assert run(**arguments) == {"cursor": 3, "skipped": [1]}
