"""Rendering of a run as one self-contained HTML page that makes no network request."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from agentloop import AttemptEnded, Compacted, RunOpened, Termination, Usage, fold
from agentloop.cli.formatting.advice import format_termination
from agentloop.cli.formatting.quantities import format_count, format_duration, format_usd
from agentloop.cli.formatting.severity import get_severity
from agentloop.cli.formatting.text import escape_controls, format_line, format_value
from agentloop.cli.journal import find_last_run_opened, get_run_status
from agentloop.cli.report import charts, usage_tables
from agentloop.cli.report.steps import Timeline
from agentloop.events import Entry

MAX_TRANSCRIPT_CHARACTERS = 16_000_000
"""Above this total, the longest texts are truncated to their head and tail."""
_CHART_KEYS = "usd", "tokens", "input_tokens", "output_tokens"
_MAX_CONTEXT_CHARTS = 5


def render_report(entries: Sequence[Entry]) -> str:
    timeline, result, last_opened = Timeline(entries), fold(entries), find_last_run_opened(entries)
    status, seconds = get_run_status(entries), max(timeline.seconds, 0.001)
    opened_entries = [e for e in entries if isinstance(e, RunOpened) and not e.path]
    turn_count = sum(isinstance(e, AttemptEnded) and e.accepted and not e.path for e in entries)
    spend_key = _select_spend_key(opened_entries, result.termination, result.usage)
    root, *children = timeline.nodes.values()
    compacted = [n for n in children if any(isinstance(s.entry, Compacted) for s in n.steps)]
    context_nodes = [root, *compacted][:_MAX_CONTEXT_CHARTS]
    style, script = _read_asset("report.css"), _read_asset("report.js")
    environment = _create_environment(_compute_max_text_length(timeline))
    return environment.from_string(_read_asset("report.html")).render(
        style=Markup(style),
        script=Markup(script),
        security_policy=_build_security_policy(style, script),
        result=result,
        status=status,
        severity=get_severity(status),
        message=format_termination(result.termination, result.run_id, last_opened.clamped),
        detail=_get_detail_fields(result.termination),
        start_time=datetime.fromtimestamp(entries[0].at, UTC),
        model=last_opened.model,
        timeline=timeline,
        seconds=seconds,
        limit_rows=usage_tables.compute_limit_usage(
            timeline, last_opened, result.usage, turn_count
        ),
        model_rows=usage_tables.compute_model_usage(timeline),
        tool_rows=usage_tables.compute_tool_usage(timeline),
        time_axis=charts.build_time_axis(seconds),
        lanes=list(charts.build_lanes(timeline, seconds)),
        spend_key=spend_key,
        spend_chart=charts.build_spend_chart(timeline, opened_entries[0], spend_key),
        context_charts=[(node, charts.build_context_chart(node)) for node in context_nodes],
    )


def _read_asset(name: str) -> str:
    return files("agentloop.cli.report").joinpath(name).read_text(encoding="utf-8")


def _build_security_policy(style: str, script: str) -> str:
    def format_hash(source: str) -> str:
        return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; style-src {format_hash(style)}; script-src {format_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _create_environment(max_text_length: int) -> Environment:
    def truncate_middle(text: str) -> str:
        if (excess := len(text) - max_text_length) <= 0:
            return text
        half = max_text_length // 2
        return f"{text[:half]}\n[… {excess:,} characters omitted from this page …]\n{text[-half:]}"

    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize_value,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_duration": format_duration,
        "format_line": format_line,
        "format_number": "{:,}".format,
        "format_offset": _format_offset,
        "format_percent": "{:.0%}".format,
        "format_usd": format_usd,
        "format_value": format_value,
        "truncate_middle": truncate_middle,
    }
    return environment


def _format_offset(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60 * 10) / 10:04.1f}"


def _finalize_value(value: object) -> object:
    """Round floats and escape control characters. Jinja calls this before HTML escaping."""
    if isinstance(value, float):
        return round(value, 3)
    return escape_controls(value) if type(value) is str else value


def _compute_max_text_length(timeline: Timeline) -> int:
    """Return the length limit per text that keeps the total within `MAX_TRANSCRIPT_CHARACTERS`."""
    lengths = sorted(len(text) for step in timeline.steps for _, text in step.blocks)
    remaining = MAX_TRANSCRIPT_CHARACTERS
    for index, length in enumerate(lengths):
        if length > (quota := remaining // (len(lengths) - index)):
            return max(quota, 200)
        remaining -= length
    return MAX_TRANSCRIPT_CHARACTERS


def _select_spend_key(
    opened_entries: list[RunOpened], termination: Termination, usage: Usage
) -> str:
    """Prefer the exhausted limit, then a configured limit, then a known cost, then tokens."""
    limited_keys = [key for key in _CHART_KEYS if any(key in e.limits for e in opened_entries)]
    candidates = [getattr(termination.detail, "key", ""), *limited_keys, "usd", "tokens"]
    available_keys = _CHART_KEYS[1:] if usage.cost_usd is None else _CHART_KEYS
    return next(key for key in candidates if key in available_keys)


def _get_detail_fields(termination: Termination) -> dict[str, Any]:
    fields = asdict(termination.detail) if termination.detail else {}
    return {name: value for name, value in fields.items() if name != "type" and value is not None}
