"""The rows of the report's tables: usage by agent, by tool and by limit."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from agentloop import AttemptStarted, CallStarted, RunOpened, Usage
from agentloop.cli.formatting.quantities import format_amount
from agentloop.cli.report.steps import Step, Timeline
from agentloop.values.budget import (
    Amount,
    add_spend,
    get_tool_call_spend,
    get_usage_spend,
    get_used_amount,
)
from agentloop.values.usage import to_decimal

_PURPOSE_LABELS = {"model": "turns", "summary": "summaries", "sample": "samples"}


class UsageGroup(NamedTuple):
    agent: str
    model: str
    purpose: str


class LimitUsage(NamedTuple):
    key: str
    used: str
    limit: str
    used_fraction: float


@dataclass
class ToolUsage:
    call_count: int = 0
    failure_count: int = 0
    seconds: float = 0.0


def compute_model_usage(timeline: Timeline) -> list[tuple[UsageGroup, Usage]]:
    """Return each group's usage, in descending order. The sum equals the run's usage."""
    totals: defaultdict[UsageGroup, Usage] = defaultdict(Usage)
    for step in timeline.steps:
        if isinstance(step.entry, AttemptStarted) and step.usage.model_calls:
            agent = "/".join(step.entry.path) or step.node.name
            totals[UsageGroup(agent, step.entry.model, _get_purpose_label(step))] += step.usage
    return sorted(
        totals.items(), key=lambda row: (row[1].cost_usd or 0, row[1].total_tokens), reverse=True
    )


def _get_purpose_label(step: Step) -> str:
    if step.status:
        return "failed or incomplete attempts"
    return _PURPOSE_LABELS.get(step.title, step.title)


def compute_tool_usage(timeline: Timeline) -> list[tuple[str, ToolUsage]]:
    totals: defaultdict[str, ToolUsage] = defaultdict(ToolUsage)
    for step in timeline.steps:
        if step.kind == "tool":
            usage = totals[step.title]
            usage.call_count += 1
            usage.failure_count += bool(step.status)
            usage.seconds += step.end - step.start
    return sorted(totals.items(), key=lambda row: row[1].seconds, reverse=True)


def compute_limit_usage(
    timeline: Timeline, run_opened: RunOpened, usage: Usage, turn_count: int
) -> list[LimitUsage]:
    """Return a row for each limit in `run_opened`, in descending order of `used_fraction`."""
    spent: dict[str, Amount] = {
        **get_usage_spend(usage),
        "turns": turn_count,
        "seconds": to_decimal(timeline.seconds),
    }
    for step in timeline.steps:
        if isinstance(step.entry, CallStarted):
            add_spend(spent, get_tool_call_spend(step.title))
    rows = []
    for key, limit in run_opened.limits.items():
        used = get_used_amount(spent, key)
        fraction = float(used / limit)
        rows.append(LimitUsage(key, format_amount(key, used), format_amount(key, limit), fraction))
    return sorted(rows, key=lambda row: row.used_fraction, reverse=True)
