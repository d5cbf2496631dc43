"""The part of a node's state that tracks tool calls."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby

from agentloop.events import AttemptEnded, CallFinished, CallStarted, Compacted
from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.history import omit_media, replace_parts, truncate_result
from agentloop.kernel.state.unresolved_writes import UnresolvedWrites
from agentloop.messages import Message, Part, ToolCall, ToolResult
from agentloop.values.approval import Decision, PendingCall
from agentloop.values.receipt import Artifact


class ToolCallState:
    def __init__(self, history: Sequence[Message], unresolved_writes: UnresolvedWrites) -> None:
        self._unresolved_writes = unresolved_writes
        self.calls: dict[str, CallRecord] = {}
        self.results: dict[str, ToolResult] = {}
        """By call id, including the results in the run's `history`."""
        self.batch: list[CallRecord] = []
        """The calls of the latest reply, until all have finished."""
        self._unfinished_count = 0
        self.finished_batches: list[list[CallRecord]] = []
        self.batch_count_at_steering = 0
        if history:
            self._load_history(history)

    def open_batch(self, entry: AttemptEnded) -> Message:
        """Register the calls of an accepted reply, and return the reply with normalized calls."""
        parts: list[Part] = list(entry.message.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCall):
                is_truncated = entry.finish == "length" and part is entry.message.calls[-1]
                call = CallRecord.from_tool_call(len(self.calls) + 1, part, is_truncated)
                self.calls[part.id] = call
                self.batch.append(call)
                parts[index] = call.request
        self._unfinished_count = len(self.batch)
        return replace_parts(entry.message, parts)

    def request_approval(self, pending_call: PendingCall) -> None:
        self.calls[pending_call.call_id].approval_request = deepcopy(pending_call)

    def apply_decision(self, decision: Decision) -> None:
        self.calls[decision.call.call_id].decision = decision

    def start_call(self, entry: CallStarted) -> None:
        self.calls[entry.call_id].started = entry

    def add_child(self, call_id: str, child_id: str) -> None:
        self.calls[call_id].child_ids.append(child_id)

    def finish_call(self, entry: CallFinished) -> Message | None:
        """Apply `entry`. If it completes the batch, return the message with all its results."""
        call = self.calls[entry.result.call_id]
        call.finished = entry
        if entry.artifacts:
            call.add_artifacts(entry.artifacts)
        call.result = self.results[call.request.id] = entry.result
        self._unresolved_writes.apply_outcome(call, entry.result.status)
        self._unfinished_count -= 1
        if self._unfinished_count:
            return None
        results = [self.results[call.request.id] for call in self.batch]
        self.finished_batches.append(self.batch)
        self.batch = []
        return Message("tool", tuple(results))

    def interrupt_batch(self) -> None:
        for call in self.batch:
            if call.may_have_written and not call.finished:
                self._unresolved_writes.add_call(call)

    def add_unfinished_artifacts(self, artifacts: tuple[Artifact, ...]) -> None:
        for call_id, emitted in groupby(artifacts, lambda artifact: artifact.call_id):
            self.calls[call_id].add_artifacts(tuple(emitted))

    def truncate_results(self, entry: Compacted) -> None:
        for call_id, kept_length in entry.clipped:
            if call := self.calls.get(call_id):
                call.result = truncate_result(self.results[call_id], kept_length)
        for call_id, indexes in entry.omitted_media:
            if (call := self.calls.get(call_id)) and call.result:
                call.result = omit_media(call.result, indexes)

    def mark_steered(self) -> None:
        self.batch_count_at_steering = len(self.finished_batches)

    def _load_history(self, history: Sequence[Message]) -> None:
        requests = {call.id: call for message in history for call in message.calls}
        for result in (result for message in history for result in message.results):
            self.results[result.call_id] = result
            if result.status == "unknown" or self._unresolved_writes.by_id:
                call = CallRecord.from_tool_call(0, requests[result.call_id], is_truncated=False)
                self._unresolved_writes.apply_outcome(call, result.status)
