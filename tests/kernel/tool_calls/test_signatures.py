"""Deriving a tool's schema and description from its function."""

from functools import cache, partial
from math import inf
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from agentloop import ToolContext, tool
from agentloop.testing import call
from tests.kernel.support import run_script


class Point(BaseModel):
    x: int


def test_schema_is_derived_from_signature_and_docstring():
    @tool
    def draw(
        position: Point,
        ctx: ToolContext[None],
        schema: Annotated[str, Field(max_length=3)] = "a",
        _size: int = Field(2, description="Pixels."),
    ):
        """Draw a dot.

        Args:
            position: Where.
        """
        return position.x

    properties = draw.parameters["properties"]
    assert draw.name == "draw"
    assert draw.description == "Draw a dot."
    assert draw.parameters["required"] == ["position"]
    assert properties["position"]["description"] == "Where."
    assert properties["schema"] == {"type": "string", "maxLength": 3, "default": "a"}
    assert properties["_size"]["description"] == "Pixels."
    assert draw.parse('{"position": {"x": 1}}') == {
        "position": Point(x=1),
        "schema": "a",
        "_size": 2,
    }
    assert draw(Point(x=3), None) == 3


async def test_partials_and_callable_objects_can_be_tools():
    class Greeter:
        async def __call__(self, name: str) -> str:
            return f"Hi {name}"

    async def scale(value: int, factor: int) -> int:
        return value * factor

    tools = [tool(Greeter()), tool(partial(scale, factor=3), name="triple")]
    script = [[call("Greeter", {"name": "Al"}), call("triple", {"value": 2})], "Done."]
    assert [
        receipt.result for receipt in (await run_script(script, tools=tools)).result.receipts
    ] == [
        "Hi Al",
        "6",
    ]


def test_only_annotations_of_model_supplied_parameters_must_resolve():
    def query(db: Missing, text: str, ctx: ToolContext[Missing]) -> Missing: ...  # noqa: F821

    query_tool = tool(partial(query, db=None))
    assert list(query_tool.parameters["properties"]) == ["text"]
    assert query_tool.context_parameter == "ctx"


def test_non_finite_numbers_are_omitted_from_the_schema_and_rejected_as_arguments():
    @tool
    def pay(amount: Annotated[int, Field(default=4)], maximum: float = inf): ...

    assert [schema.get("default") for schema in pay.parameters["properties"].values()] == [4, None]
    assert pay.parse("{}") == {"amount": 4, "maximum": inf}
    with pytest.raises(ValueError, match="finite"):
        pay.parse('{"maximum": "NaN"}')


@pytest.mark.parametrize(
    "parameter_section",
    [
        "Args:\n    row: Its id.",
        ":param row: Its id.",
        "Parameters\n----------\nrow : int\n    Its id.",
    ],
)
def test_description_includes_docstring_sections_after_the_parameters(parameter_section):
    def delete_row(row: int): ...

    warning_heading = "Warnings\n--------" if "--" in parameter_section else "Warning:"
    delete_row.__doc__ = (
        f"Delete a row.\n\n{parameter_section}\n\n{warning_heading}\nBack up first."
    )
    delete_tool = tool(delete_row)
    assert delete_tool.description == f"Delete a row.\n\n{warning_heading}\nBack up first."
    assert delete_tool.parameters["properties"]["row"]["description"].startswith("Its id.")


def test_decorated_functions_and_callable_objects_keep_their_docstrings():
    class Search:
        """Search the web."""

        def __call__(self, query: str): ...

    @cache
    def look_up(query: str):
        """Look it up."""

    assert [
        (wrapped_tool.name, wrapped_tool.description)
        for wrapped_tool in map(tool, (Search(), look_up))
    ] == [
        ("Search", "Search the web."),
        ("look_up", "Look it up."),
    ]


def test_type_of_an_unannotated_parameter_is_that_of_its_default():
    @tool
    def list_rows(limit=10, is_sorted=False, cursor=None, prefix=Field("a", max_length=2)): ...  # noqa: B008

    types = [schema.get("type") for schema in list_rows.parameters["properties"].values()]
    assert types == ["integer", "boolean", None, "string"]
    assert list_rows.parse('{"limit": "3", "cursor": [1]}') == {
        "limit": 3,
        "is_sorted": False,
        "cursor": [1],
        "prefix": "a",
    }


def test_sentinel_default_is_omitted_from_the_schema():
    unset = object()

    @tool
    def rename(title: str = unset): ...

    assert rename.parameters["properties"] == {"title": {"type": "string"}}
    assert rename.parse("{}")["title"] is unset


@pytest.mark.parametrize(
    ("docstring", "remaining_text"),
    [
        ("Args:\n    row (int): Its id.\n    Rows are final.", "Args:\n    Rows are final."),
        (
            "Args:\n    old: Gone.\n        Truly.\n    row: Its id.",
            "Args:\n    old: Gone.\n        Truly.",
        ),
        ("Args:\n    row: Its id.\n    row: Not 0.", "Args:\n    row: Not 0."),
        ("Args:\n    row: Its id.\n    context: Injected.\n\nRaises:\n    ?", "Raises:\n    ?"),
        ("Args:\n- row: Its id.\n\nBe careful.", "Be careful."),
        ("Args:\n    None.\n\nKeyword Args:\n    row: Its id.", "Args:\n    None."),
        (":param int row: Its id.\n:param old: Gone.\n:type row: int", ":param old: Gone."),
        (
            ":param broken\n@param row: Its id.\n:returns: Nothing.",
            ":param broken\n:returns: Nothing.",
        ),
        (
            "Parameters\n----------\nrow, context : int\n    Its id.\nold : str\n    Gone.",
            "Parameters\n----------\nold : str\n    Gone.",
        ),
        (
            "Parameters\n----------\nrow\n    Its id.\n\nNotes\n-----\nrow : final",
            "Notes\n-----\nrow : final",
        ),
    ],
)
def test_docstring_text_that_describes_no_parameter_is_kept(docstring, remaining_text):
    def delete_row(row: int, context: ToolContext): ...

    delete_row.__doc__ = f"Delete a row.\n\n{docstring}"
    delete_tool = tool(delete_row)
    assert delete_tool.description == f"Delete a row.\n\n{remaining_text}"
    assert delete_tool.parameters["properties"]["row"]["description"] == "Its id."
