"""The completion order of sibling nodes, which matters only if they compete for a budget."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from agentloop.testing.transcripts.steps import Answer, Edit, Result, Step, Stop


def clear_irrelevant_order(nodes: Mapping[str, Sequence[Step]]) -> dict[str, list[Step]]:
    """Clear each `order` unless a child was near a limit, so that recordings are deterministic."""
    if any(
        _indicates_low_budget(step) for key, steps in nodes.items() if "/" in key for step in steps
    ):
        return {key: list(steps) for key, steps in nodes.items()}
    return {
        key: [
            replace(step, order=0) if isinstance(step, (Answer, Result)) else step for step in steps
        ]
        for key, steps in nodes.items()
    }


def _indicates_low_budget(step: Step) -> bool:
    is_exhausted = isinstance(step, Stop) and step.kind == "budget_exhausted"
    return is_exhausted or (isinstance(step, Edit) and step.type == "notice")
