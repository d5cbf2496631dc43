"""Pydantic models and a tool that the request and schema tests share."""

from typing import Literal

from pydantic import BaseModel, Field

from agentloop.provider import ToolSchema


class City(BaseModel):
    kind: Literal["city"]
    name: str = Field(max_length=40)
    height: int | None = None


class Trip(BaseModel):
    stops: list[City]


class Tree(BaseModel):
    children: list[Tree] = []


TOOLS = (ToolSchema("plan", "Plan a trip.", Trip.model_json_schema()),)
