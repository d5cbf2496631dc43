"""Makes a replay independent of the text that agentloop itself writes.

A release may reword notices, corrections, the request for typed output, and the results that the
kernel or a built-in tool writes. Each such text is replaced with its recorded version before the
steps are compared, so only its type or status and its position must match. The run itself keeps
the current text.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentloop.events import CallFinished, Corrected, Entry, Noticed, RunOpened, RunStarted
from agentloop.messages import Message, Part, Text, ToolResult
from agentloop.nodes.spec import READ_RESULT, NodeSpec
from agentloop.testing.transcripts.redaction import TranscriptRedactor
from agentloop.testing.transcripts.steps import Edit, Result, Setup, Step

_KERNEL_STATUSES = ("invalid", "denied", "skipped", "timeout")
_CLOCK_TOLERANCE = 1e-6  # seconds; a duration is a difference of two floats


@dataclass(slots=True)
class Replacements:
    """The replacements of all runs of a loop, which also apply to the `history` of a later run."""

    results: dict[ToolResult, str] = field(default_factory=dict)
    corrections: dict[str, str] = field(default_factory=dict)

    def restore_message(self, message: Message) -> Message:
        parts = tuple(self._restore_part(part, message.role) for part in message.parts)
        return replace(message, parts=parts)

    def _restore_part(self, part: Part, role: str) -> Part:
        if isinstance(part, ToolResult) and part in self.results:
            return replace(part, text=self.results[part])
        if not (isinstance(part, Text) and role == "user"):
            return part
        # A correction's message embeds the problem in a fixed template.
        problem = max((p for p in self.corrections if p in part.text), key=len, default=None)
        if problem is None:
            return part
        return replace(part, text=part.text.replace(problem, self.corrections[problem]))


class TextRestorer:
    """Replaces agentloop's own text in one node's entries with the text of its recorded steps."""

    def __init__(
        self,
        spec: NodeSpec[Any],
        recorded: Sequence[Step],
        call_numbers: Mapping[str, int],
        replacements: Replacements,
    ) -> None:
        self.spec = spec
        """The node's current spec, which a resume may change."""
        self._instructions = next((s.instructions for s in recorded if isinstance(s, Setup)), "")
        self._call_numbers, self._replacements = call_numbers, replacements
        self._redactor = TranscriptRedactor()
        self._results = {step.call: step for step in recorded if isinstance(step, Result)}
        edits = [step for step in recorded if isinstance(step, Edit)]
        self._notices = deque(edit.text for edit in edits if edit.type == "notice")
        self._corrections = deque(edit.text for edit in edits if edit.type == "correction")

    def restore_entry(self, entry: Entry) -> Entry:
        match entry:
            case CallFinished() if self._has_agentloop_text(entry) or self._has_recorded_text(
                entry
            ):
                return self._restore_result(entry)
            case Noticed() if self._notices:
                return replace(entry, text=self._notices.popleft())
            case Corrected() if self._corrections:
                problem = self._corrections.popleft()
                if entry.problem and problem != entry.problem:
                    self._replacements.corrections[entry.problem] = problem
                return replace(entry, problem=problem)
            case RunOpened() if self.spec.output_contract.schema is not None:
                return replace(entry, instructions=self._restore_instructions(entry.instructions))
            case RunStarted() if self._replacements.results or self._replacements.corrections:
                history = tuple(map(self._replacements.restore_message, entry.history))
                return replace(entry, history=history)
        return entry

    def _restore_instructions(self, instructions: str) -> str:
        """Restore the kernel's request for typed output, the line before the final schema line."""
        lines, recorded_lines = instructions.split("\n"), self._instructions.split("\n")
        if len(recorded_lines) > 1 and lines[-1] == recorded_lines[-1]:
            lines[-2] = recorded_lines[-2]
        return "\n".join(lines)

    def _has_agentloop_text(self, entry: CallFinished) -> bool:
        result = entry.result
        if result.status in _KERNEL_STATUSES or result.tool == READ_RESULT:
            return True
        if result.status == "ok" or (tool := self.spec.tools_by_name.get(result.tool)) is None:
            return False
        if tool.builtin or tool.child is not None:
            return True
        # The kernel reports the timeout of a writing call with the status `unknown`.
        timed_out = tool.timeout is not None and entry.duration >= tool.timeout - _CLOCK_TOLERANCE
        return result.status == "unknown" and timed_out

    def _has_recorded_text(self, entry: CallFinished) -> bool:
        """Return whether the result differs from the recorded one at most in its redaction."""
        recorded = self._results.get(self._call_numbers[entry.result.call_id])
        return recorded is not None and self._redactor.is_same_text(
            recorded.text, entry.result.text
        )

    def _restore_result(self, entry: CallFinished) -> CallFinished:
        result = entry.result
        recorded = self._results.get(self._call_numbers[result.call_id])
        if recorded is None or recorded.status != result.status:
            return entry
        if result.full_length is None and result.text != recorded.text:
            self._replacements.results[result] = recorded.text
        return replace(entry, result=replace(result, text=recorded.text), text_key=None)
