"""The nodes of a small workflow: plan, research in parallel, review.

`research_anyio.py` and `research_temporal.py` each orchestrate them.
"""

import json
from hashlib import sha256
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from agentloop import (
    Budget,
    NodeInput,
    NodeResult,
    NodeSpec,
    SharedBudget,
    ToolContext,
    Workflow,
    tool,
)

LIBRARY = {
    "tides": "Tidal plants give power on a timetable, but few coasts suit them.",
    "wind": "Offshore wind is cheap at scale, but it needs storage for calm weeks.",
}


class Plan(BaseModel):
    topics: Annotated[list[str], Field(min_length=1, max_length=5)]


class Review(BaseModel):
    accepted: bool
    comment: str


@tool(read_only=True)
def look_up(topic: str) -> str:
    """Read what the library has on a topic."""
    return LIBRARY.get(topic, f"Unknown topic. Available topics: {', '.join(LIBRARY)}.")


@tool(read_only=True)
def draft_note(text: str, context: ToolContext[None]) -> str:
    """Submit a note for the report."""
    context.emit("note", text)
    return "Drafted."


@tool(read_only=True)
def read_findings(context: ToolContext[None]) -> str:
    """Read what the researchers found."""
    return json.dumps(context.workflow and context.workflow.artifacts)


planner = NodeSpec("planner", instructions="Split the question into topics.", output=Plan)
researcher = NodeSpec(
    "researcher",
    instructions="Look the topic up, draft a note, and answer in one sentence.",
    tools=[look_up, draft_note],
)
reviewer = NodeSpec(
    "reviewer",
    instructions="Read the findings and judge whether they answer the question.",
    tools=[read_findings],
    output=Review,
)


def build_step_input(spec: NodeSpec, prompt: str, snapshot: Workflow) -> NodeInput:
    """Return a step's input, with the workflow's shared budget and a deterministic `run_id`."""
    return NodeInput(
        spec,
        prompt,
        workflow=snapshot,
        run_id=f"{snapshot.id}-{snapshot.node_id}",
        shared_budgets=[SharedBudget(snapshot.id, Budget(tokens=200_000))],
    )


def commit_artifacts(output_directory: Path, result: NodeResult) -> None:
    """Write the artifacts of `result` to `output_directory`. This is idempotent."""
    output_directory.mkdir(exist_ok=True)
    file_stem = sha256(result.run_id.encode()).hexdigest()[:16]
    notes = "\n".join(artifact.content for artifact in result.artifacts)
    (output_directory / f"{file_stem}.txt").write_text(notes, encoding="utf-8")
