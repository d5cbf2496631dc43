"""Test agents, and tools that log each side effect to a file that outlives a crash."""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from agentloop import NodeSpec, ToolContext, tool
from agentloop.tools import delegate


async def ignore_effect(label):
    pass


@dataclass
class EffectLog:
    path: Path
    after_effect: Callable[[str], Awaitable[None]] = ignore_effect
    """Awaited with the label immediately after each side effect."""

    def read_effects(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def read_labels(self):
        return [effect["label"] for effect in self.read_effects()]


async def record_effect(tool_name, label, context):
    effect = {"tool": tool_name, "label": label, "key": context.idempotency_key, "pid": os.getpid()}
    with context.deps.path.open("a") as file:
        file.write(json.dumps(effect) + "\n")
    await context.deps.after_effect(label)
    return f"Done: {label}"


@tool
async def pay(label: str, context: ToolContext[EffectLog]) -> str:
    """Send money."""
    return await record_effect("pay", label, context)


@tool(idempotent=True)
async def save(label: str, context: ToolContext[EffectLog]) -> str:
    """Overwrite a file."""
    return await record_effect("save", label, context)


@tool(read_only=True)
async def read(label: str, context: ToolContext[EffectLog], words: int = 0, note: str = "") -> str:
    """Read a page."""
    return await record_effect("read", label, context) + " word" * words


@tool(approval=True)
async def publish(label: str, context: ToolContext[EffectLog]) -> str:
    """Post in public."""
    return await record_effect("publish", label, context)


class Invoice(BaseModel):
    due: date = Field(alias="dueOn")
    total: Annotated[Decimal, AfterValidator(lambda cents: cents.scaleb(-2))]


accountant = NodeSpec("accountant", tools=[read, pay], output=Invoice)
helper = NodeSpec("helper", tools=[pay, read, publish])
lead = NodeSpec(
    "lead", tools=[pay, save, read, publish, delegate(helper, parallel=True)], max_context=4000
)


def build_call(tool, label, **extra_arguments):
    return tool.name, {"label": label, **extra_arguments}
