"""Conversion of a journal to report steps: prompts, model calls, tool calls and notes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from agentloop import Media, Message, Usage
from agentloop import events as ev
from agentloop.cli.formatting.advice import format_termination
from agentloop.cli.formatting.entry_notes import build_note
from agentloop.cli.formatting.severity import Severity, get_fault_severity, get_severity
from agentloop.cli.formatting.text import format_value
from agentloop.cli.journal import DisplayPaths
from agentloop.messages import Reasoning, ToolCall
from agentloop.values.receipt import Artifact

type StepKind = Literal["prompt", "model", "tool", "note"]
type TextBlock = tuple[str, str]
"""A label and its text."""


@dataclass(eq=False)
class Node:
    path: tuple[str, ...]
    """The path from `DisplayPaths`, in which siblings with the same name are numbered."""
    name: str
    instructions: str | None = None
    steps: list[Step] = field(default_factory=list)
    tool_calls: dict[str, ToolCall] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Step:
    number: int
    node: Node
    kind: StepKind
    title: str
    start: float
    end: float
    """Seconds of running time, which excludes the time between a stop and a resume."""
    entry: ev.Entry
    """The entry that started the step."""
    preview: str = ""
    severity: Severity = "info"
    status: str = ""
    """Empty unless the call failed or is incomplete."""
    blocks: list[TextBlock] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)


class Timeline:
    """The steps of a run tree, in journal order and by node."""

    def __init__(self, entries: Sequence[ev.Entry]) -> None:
        self.steps: list[Step] = []
        self.nodes: dict[str, Node] = {}
        self.resume_times: list[float] = []
        self.seconds = 0.0
        self._root_run_id = entries[0].run_id
        self._clamped_keys: tuple[str, ...] = ()
        self._display_paths = DisplayPaths()
        self._unfinished: dict[tuple[str, str | None], Step] = {}
        """Keyed by run id and call id. The call id of a model call is `None`."""
        previous = entries[0]
        for entry in entries:
            if isinstance(entry, ev.RunOpened) and not entry.path and previous is not entries[0]:
                self.resume_times.append(self.seconds)
                self._unfinished = {key: step for key, step in self._unfinished.items() if key[1]}
            else:
                self.seconds += max(entry.at - previous.at, 0)
            self._apply_entry(entry)
            previous = entry
        for (_, call_id), step in self._unfinished.items():
            step.end = self.seconds if call_id else step.end

    def _apply_entry(self, entry: ev.Entry) -> None:
        match entry:
            case ev.RunStarted():
                self._apply_run_started(entry)
            case ev.RunOpened():
                self._apply_run_opened(entry)
            case ev.AttemptStarted(purpose=purpose):
                title = "model" if purpose == "turn" else purpose.replace("_", "-")
                step = self._start_step(entry, "model", title, None)
                step.usage = entry.hold  # an attempt that never ends is charged its reservation
            case ev.AttemptEnded():
                self._apply_attempt_ended(entry)
            case ev.CallStarted():
                if (entry.run_id, entry.call_id) not in self._unfinished:
                    step = self._start_step(entry, "tool", entry.tool, entry.call_id)
                    self._add_arguments(step, entry.call_id)
            case ev.CallFinished():
                self._apply_call_finished(entry)
            case ev.Noticed(text=text):
                self._add_note(entry, "info", "notice", text)
            case ev.RunStopped(termination=termination):
                message = format_termination(termination, self._root_run_id, self._clamped_keys)
                kind = termination.kind
                step = self._add_note(entry, get_severity(kind), kind, message)
                step.blocks += map(_format_artifact, entry.artifacts)
            case _ if note := build_note(entry):
                step = self._add_note(entry, *note)
                if isinstance(entry, ev.Compacted) and entry.summary:
                    step.blocks.append(("Summary", entry.summary))

    def _add_step(self, entry: ev.Entry, kind: StepKind, title: str) -> Step:
        node = self.nodes[entry.run_id]
        step = Step(len(self.steps) + 1, node, kind, title, self.seconds, self.seconds, entry)
        self.steps.append(step)
        node.steps.append(step)
        return step

    def _start_step(self, entry: ev.Entry, kind: StepKind, title: str, call_id: str | None) -> Step:
        step = self._unfinished[entry.run_id, call_id] = self._add_step(entry, kind, title)
        step.severity, step.status = "warning", "unfinished"
        return step

    def _add_note(self, entry: ev.Entry, severity: Severity, title: str, text: str) -> Step:
        step = self._add_step(entry, "note", title)
        step.severity, step.preview, step.blocks = severity, text, [("", text)]
        return step

    def _apply_run_started(self, entry: ev.RunStarted) -> None:
        self._display_paths.apply_entry(entry)
        path = self._display_paths.get_path(entry)
        self.nodes[entry.run_id] = Node(path, path[-1] if path else entry.name)
        step = self._add_step(entry, "prompt", "task" if entry.path else "prompt")
        step.preview = entry.prompt.text
        step.blocks += [(f"Earlier {m.role} message", _format_message(m)) for m in entry.history]
        if entry.context:
            step.blocks.append(("Context", _format_message(entry.context)))
        step.blocks.append(("Prompt", _format_message(entry.prompt)))

    def _apply_run_opened(self, entry: ev.RunOpened) -> None:
        node = self.nodes[entry.run_id]
        if not entry.path:
            self._clamped_keys = entry.clamped
        limits = ", ".join(f"{key} {limit:,}" for key, limit in entry.limits.items())
        settings = [("Model", entry.model), ("Limits", limits), ("Tools", ", ".join(entry.tools))]
        if entry.instructions != node.instructions:
            settings.append(("Instructions", entry.instructions))
        if node.instructions is None:
            node.steps[0].blocks += settings
        else:
            self._add_note(entry, "info", "resumed", f"{entry.model}, {limits}").blocks = settings
        node.instructions = entry.instructions

    def _apply_attempt_ended(self, entry: ev.AttemptEnded) -> None:
        step, message = self._unfinished.pop((entry.run_id, None)), entry.message
        step.end, step.usage = self.seconds, entry.usage
        step.severity, step.status = "info", ""
        step.node.tool_calls |= {call.id: call for call in message.calls}
        tool_names = ", ".join(call.name for call in message.calls)
        step.preview = message.text.strip() or (tool_names and f"→ {tool_names}")
        reasoning = "\n".join(part.text for part in message.parts if isinstance(part, Reasoning))
        step.blocks += ("Reasoning", reasoning), ("Reply", message.text), ("Calls", tool_names)
        if fault := entry.fault:
            step.severity = get_fault_severity(fault)
            step.status, step.preview = fault.kind, fault.message
            step.blocks.append(("Error", fault.message))
        elif entry.purpose == "sample" and entry.finish:
            step.preview = ""  # a sample is requested only for its usage
        elif entry.finish not in ("stop", "pause"):
            step.severity, step.status = "warning", entry.finish or "interrupted"

    def _add_arguments(self, step: Step, call_id: str) -> None:
        raw_arguments = step.node.tool_calls[call_id].arguments
        if isinstance(step.entry, ev.CallStarted):
            arguments = step.entry.arguments
            step.blocks += [(name, format_value(value)) for name, value in arguments.items()]
            step.preview = " ".join(f"{name}={text}" for name, text in step.blocks)
        else:
            step.preview, step.blocks = raw_arguments, [("Arguments", raw_arguments)]

    def _apply_call_finished(self, entry: ev.CallFinished) -> None:
        result = entry.result
        if (step := self._unfinished.pop((entry.run_id, result.call_id), None)) is None:
            step = self._add_step(entry, "tool", result.tool)
            self._add_arguments(step, result.call_id)
        step.end, step.severity, step.status = self.seconds, "info", ""
        if result.status != "ok":
            step.severity, step.status = get_severity(result.status), result.status
        label = "Result"
        if result.full_length:
            label += f", truncated from {result.full_length:,} characters"
        step.blocks.append((label, "\n".join([result.text, *map(_format_media, result.media)])))
        step.blocks += map(_format_artifact, entry.artifacts)
        step.blocks.append(("Traceback", entry.traceback or ""))


def _format_message(message: Message) -> str:
    lines = [message.text]
    lines += [_format_media(part) for part in message.parts if isinstance(part, Media)]
    lines += [f"{call.name} {call.arguments}" for call in message.calls]
    lines += [result.text for result in message.results]
    return "\n".join(filter(None, lines))


def _format_artifact(artifact: Artifact) -> TextBlock:
    return f"Artifact {artifact.name}", format_value(artifact.content)


def _format_media(media: Media) -> str:
    return f"[{media.media_type}, {len(media.data) * 3 // 4:,} bytes]"
