"""The geometry of the report's charts. Every position is a percentage of the plot area."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import floor, log10
from typing import NamedTuple

from agentloop import AttemptStarted, Compacted, RunOpened
from agentloop.cli.formatting.quantities import format_usd
from agentloop.cli.report.steps import Node, Step, Timeline
from agentloop.events import AUXILIARY_PURPOSES
from agentloop.values.budget import get_usage_spend

_MAX_TOOL_TRACKS = 4
_TIME_INTERVALS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400)
_TIME_UNITS = (3600, "h"), (60, "min"), (1, "s"), (0, "ms")


class Tick(NamedTuple):
    position: float
    label: str


class Mark(NamedTuple):
    step: Step
    left: float
    width: float
    track: int


@dataclass
class Lane:
    node: Node
    marks: list[Mark]
    track_count: int


@dataclass
class Chart:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: dict[str, str]
    """SVG path data by CSS class."""
    step_numbers: list[int]
    """The step number of each column."""
    marks: list[Mark] = field(default_factory=list)


def build_time_axis(seconds: float) -> list[Tick]:
    min_interval = seconds / 8
    interval = _round_up_interval(min_interval)
    if interval > 10:
        candidates = (candidate for candidate in _TIME_INTERVALS if candidate >= min_interval)
        interval = next(candidates, 3600 * (interval // 3600))
    unit_seconds, symbol = next(unit for unit in _TIME_UNITS if interval >= unit[0])
    return _build_ticks(
        seconds, interval, lambda value: f"{value / (unit_seconds or 0.001):g} {symbol}"
    )


def build_lanes(timeline: Timeline, seconds: float) -> Iterator[Lane]:
    """Yield a lane per node, with model calls and notes on track 0 and tool calls on the others."""
    for node in timeline.nodes.values():
        track_end_times: list[float] = []
        marks = []
        for step in node.steps:
            if step.kind in ("model", "tool") or _is_highlighted(step):
                track = 1 + _allocate_track(track_end_times, step) if step.kind == "tool" else 0
                left, width = 100 * step.start / seconds, 100 * (step.end - step.start) / seconds
                marks.append(Mark(step, left, width, track))
        marks.sort(key=lambda mark: _is_highlighted(mark.step))  # draw highlighted marks on top
        yield Lane(node, marks, 1 + len(track_end_times))


def _is_highlighted(step: Step) -> bool:
    return step.severity in ("warning", "error") or isinstance(step.entry, Compacted)


def _allocate_track(end_times: list[float], step: Step) -> int:
    free_tracks = (index for index, end in enumerate(end_times) if end <= step.start)
    track = min(next(free_tracks, len(end_times)), _MAX_TOOL_TRACKS - 1)
    end_times[track : track + 1] = [step.end]
    return track


def build_spend_chart(timeline: Timeline, run_opened: RunOpened, key: str) -> Chart:
    """Plot the cumulative spend after each model call, and the limit that applied to the call."""
    calls, limits = [], []
    for step in timeline.steps:
        if isinstance(step.entry, RunOpened) and not step.node.path:
            run_opened = step.entry
        elif step.kind == "model":
            calls.append(step)
            limits.append(float(run_opened.limits.get(key, 0)))
    totals = list(accumulate(float(get_usage_spend(call.usage)[key]) for call in calls))
    format_label = format_usd if key == "usd" else _abbreviate_number
    return _build_chart(calls, {"total": totals}, limits, format_label)


def build_context_chart(node: Node) -> Chart:
    """Plot the input tokens and cached tokens of each turn of `node`, and its compactions."""
    calls: list[Step] = []
    input_sizes, input_limits, compactions = [], [], []
    for step in node.steps:
        entry = step.entry
        if isinstance(entry, AttemptStarted) and entry.purpose not in AUXILIARY_PURPOSES:
            calls.append(step)
            is_reported = step.usage.input_tokens and not step.usage.estimated_tokens
            input_sizes.append(step.usage.input_tokens if is_reported else entry.estimate)
            input_limits.append(entry.room)
        elif isinstance(entry, Compacted):
            compactions.append((step, len(calls)))
    if min(input_limits, default=0) > 2 * max(input_sizes, default=0):
        input_limits = []  # a limit far above the data would compress the y axis
    areas = {"input": input_sizes, "cached": [call.usage.cache_read_tokens for call in calls]}
    chart = _build_chart(calls, areas, input_limits, _abbreviate_number)
    column_count = max(len(calls), 1)
    chart.marks = [Mark(step, 100 * column / column_count, 0, 0) for step, column in compactions]
    return chart


def _build_chart(
    calls: list[Step],
    areas: Mapping[str, Sequence[float]],
    limits: Sequence[float],
    format_label: Callable[[float], str],
) -> Chart:
    y_max = 1.08 * max([*limits, *(value for values in areas.values() for value in values), 0]) or 1
    series = {name: _build_area_path(values, y_max) for name, values in areas.items()}
    if any(limits):
        series["limit"] = _build_limit_path(limits, y_max)
    column_count = max(len(calls), 1)
    x_interval = max(_round_up_interval(column_count / 6), 1)
    edge_ticks = _build_ticks(column_count, x_interval, _abbreviate_number)[1:]
    x_ticks = [Tick(position - 50 / column_count, label) for position, label in edge_ticks]
    y_ticks = _build_ticks(y_max, _round_up_interval(y_max / 5), format_label)
    return Chart(x_ticks, y_ticks, series, [call.number for call in calls])


def _build_area_path(values: Sequence[float], y_max: float) -> str:
    """Return the SVG path of a step area chart with one column per value."""
    outline = "".join(
        f"V{100 - 100 * value / y_max:.2f}H{100 * column / len(values):.3f}"
        for column, value in enumerate(values, 1)
    )
    return f"M0,100{outline}V100Z"


def _build_limit_path(limits: Sequence[float], y_max: float) -> str:
    """Return an SVG path with a horizontal line over each range of columns that has a limit."""
    path, left = "", 0.0
    for limit, columns in groupby(limits):
        width = 100 * len(list(columns)) / len(limits)
        path += f"M{left:.3f},{100 - 100 * limit / y_max:.2f}h{width:.3f}" if limit else ""
        left += width
    return path


def _round_up_interval(minimum: float) -> float:
    """Round `minimum` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** floor(log10(minimum))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= minimum)


def _build_ticks(
    maximum: float, interval: float, format_label: Callable[[float], str]
) -> list[Tick]:
    values = [round(index * interval, 12) for index in range(int(maximum / interval) + 1)]
    return [Tick(100 * value / maximum, format_label(value)) for value in values]


def _abbreviate_number(number: float) -> str:
    if number >= 1e6:
        return f"{number / 1e6:g}M"
    return f"{number / 1e3:g}k" if number >= 1000 else f"{number:g}"
