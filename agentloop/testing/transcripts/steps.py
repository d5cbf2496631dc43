"""The steps of a transcript: the inputs and the replies of a node's model calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from agentloop.events import ModelFacts, Purpose
from agentloop.messages import Media, Part, Status
from agentloop.provider import Fault, FinishReason, ToolSchema
from agentloop.termination import TerminationKind
from agentloop.values.receipt import Artifact
from agentloop.values.usage import Usage


@dataclass(slots=True, kw_only=True)
class Task:
    type: Literal["task"] = "task"
    agent: str
    history: str = ""
    """Only the message count and a digest, so that a run does not repeat all earlier runs."""
    context: str = ""
    prompt: str


@dataclass(slots=True, kw_only=True)
class Setup:
    type: Literal["setup"] = "setup"
    model: str
    instructions: str = ""
    tools: tuple[str, ...] = ()


@dataclass(slots=True, kw_only=True)
class Offer:
    """Settings and tool schemas. The journal lacks them, so only a live recording has this step."""

    type: Literal["offer"] = "offer"
    settings: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[ToolSchema, ...] = ()


@dataclass(slots=True, kw_only=True)
class Result:
    type: Literal["result"] = "result"
    call: int
    """The 1-based index among the node's tool calls."""
    tool: str
    status: Status
    text: str
    """The full text, even if the model received it truncated."""
    media: tuple[Media, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    evidence: tuple[str, ...] | None = None
    order: int = 0
    """The 1-based index among all nodes' answers and results, or 0 if the order is irrelevant."""


@dataclass(slots=True)
class Edit:
    """Any other change to the model's input."""

    type: Literal["correction", "notice", "steering", "compaction", "stripped"]
    text: str


@dataclass(slots=True, kw_only=True)
class Answer:
    """One attempt at a model call."""

    type: Literal["answer"] = "answer"
    purpose: Purpose = "turn"
    parts: tuple[Part, ...] = ()
    finish: FinishReason | None = "stop"
    fault: Fault | None = None
    usage: Usage | None = None
    """Only what the provider reported."""
    waited: bool = False
    """The run retried the same model after a delay."""
    context_edited: bool = False
    """The run accepted an input count that is unexpectedly low, as after a server's edit."""
    order: int = 0


@dataclass(slots=True, kw_only=True)
class Model:
    type: Literal["model"] = "model"
    facts: ModelFacts


@dataclass(slots=True, kw_only=True)
class Count:
    """The provider counted a request's input."""

    type: Literal["count"] = "count"
    tokens: int


@dataclass(slots=True)
class Note:
    """A setting or decision that a test must repeat to reproduce the run. Replay ignores it."""

    type: Literal["limits", "approval"]
    text: str


@dataclass(slots=True, kw_only=True)
class Stop:
    type: Literal["stop"] = "stop"
    kind: TerminationKind
    usage: Usage
    artifacts: tuple[Artifact, ...] = ()
    """Emitted by calls that were unfinished."""


RequestStep = Task | Setup | Offer | Result | Edit
"""The steps that a request is built from, in addition to earlier answers."""
Step = RequestStep | Answer | Model | Count | Note | Stop
