"""The state of one node. `apply_entry` dispatches each entry to the parts that it affects."""

from typing import assert_never

from agentloop import events as ev
from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.conversation import ConversationState
from agentloop.kernel.state.history import has_content
from agentloop.kernel.state.recovery import RecoveryState
from agentloop.kernel.state.spend import SpendState
from agentloop.kernel.state.tool_calls import ToolCallState
from agentloop.kernel.state.turns import TurnState
from agentloop.kernel.state.unresolved_writes import UnresolvedWrites
from agentloop.kernel.tokens.calibration import TokenCalibration


class NodeState:
    """Each part's fields are assigned only by that part's own methods."""

    def __init__(
        self, started: ev.RunStarted, parent: NodeState | None, unresolved_writes: UnresolvedWrites
    ) -> None:
        self.id, self.started = started.run_id, started
        self.opened: ev.RunOpened | None = None
        self.stopped: ev.RunStopped | None = None
        self.revision = 0
        self.updated_at = started.at
        self._elapsed_seconds = 0.0
        self._running_since: float | None = None
        self.ancestors: tuple[NodeState, ...] = (parent, *parent.ancestors) if parent else ()
        self.children: dict[str, NodeState] = {}
        if parent is not None and started.parent_call_id is not None:
            parent.children[self.id] = self
            parent.tool_calls.add_child(started.parent_call_id, self.id)

        self.conversation = ConversationState(started)
        self.turns = TurnState()
        self.tool_calls: ToolCallState = ToolCallState(started.history, unresolved_writes)
        self.spend: SpendState = SpendState(parent.spend if parent else None)
        self.calibration = TokenCalibration()
        self.recovery = RecoveryState()

    @property
    def scope(self) -> str:
        """The `LimitDetail.scope` of the node's own budget."""
        return f"run:{self.id}"

    def get_children(self, call: CallRecord) -> list[NodeState]:
        return [self.children[child_id] for child_id in call.child_ids]

    def get_elapsed_seconds(self, now: float) -> float:
        """Return the running time, summed over resumes."""
        current = 0 if self._running_since is None else now - self._running_since
        return self._elapsed_seconds + current

    def interrupt_work(self) -> None:
        """Assume the worst case: charge the whole reservation, and mark open writes unresolved."""
        self._elapsed_seconds, self._running_since = self.get_elapsed_seconds(self.updated_at), None
        if self.spend.in_flight is not None:
            self.spend.settle_attempt(self.spend.in_flight.hold)
        self.tool_calls.interrupt_batch()

    def retract_revision(self) -> None:
        self.revision -= 1

    def apply_entry(self, entry: ev.Entry) -> None:
        for node in (self, *self.ancestors):
            node.revision += 1
            node.updated_at = entry.at
        match entry:
            case ev.AttemptStarted():
                self.spend.reserve_attempt(entry)
                self.recovery.start_attempt(entry)
                if entry.purpose == "turn":
                    self.turns.start_turn(entry)
            case ev.AttemptEnded():
                self._end_attempt(entry)
            case ev.CallStarted():
                if self.tool_calls.calls[entry.call_id].started is None:
                    self.spend.charge_tool_call(entry.tool)
                self.tool_calls.start_call(entry)
            case ev.CallFinished():
                if (results := self.tool_calls.finish_call(entry)) is not None:
                    self.conversation.append_message(results)
                    self.calibration.mark_batch_uncounted()
                    self._flush_steering()
            case ev.RunOpened():
                self.opened, self.stopped = entry, None
                self._running_since = entry.at - entry.startup_seconds
                self.recovery = RecoveryState()
            case ev.RunStopped():
                self.interrupt_work()
                self.stopped = entry
                self.turns.reset_corrections()
                self.tool_calls.add_unfinished_artifacts(entry.artifacts)
            case ev.AttemptDiscarded():
                self.turns.discard_attempt(entry)
                self.recovery.discard_attempt(entry)
                if entry.fallback is not None:
                    self.conversation.allow_compaction()
            case ev.LimitLearned():
                self.recovery.learn_limit(entry)
            case ev.Sampled():
                self.calibration.apply_sample(entry)
            case ev.Stripped():
                self.conversation.apply_stripping(entry)
                self.calibration.discard_samples()
                self.recovery.clear_failed_attempt()
            case ev.Compacted():
                self.conversation.apply_compaction(entry, self.calibration.covers_last_batch)
                self.calibration.discard_samples()
                self.recovery.mark_compacted()
                self.tool_calls.truncate_results(entry)
            case ev.Corrected():
                self.conversation.apply_correction(entry)
                self.turns.add_correction()
                self.recovery.clear_failed_attempt()
            case ev.Steered():
                self.conversation.enqueue_steering(entry.text)
                self._flush_steering()
            case ev.Noticed():
                self.conversation.apply_notice(entry)
            case ev.ApprovalRequested():
                self.tool_calls.request_approval(entry.call)
            case ev.ApprovalAnswered():
                self.tool_calls.apply_decision(entry.decision)
            case ev.Overspent():
                self.spend.add_overspent_limit(entry.detail)
                self.recovery.mark_limit_exceeded(entry.detail)
            case ev.RunStarted() | ev.InputDropped() | ev.LoopWarning() | ev.BudgetWarning():
                pass
            case _:
                assert_never(entry)

    def _end_attempt(self, entry: ev.AttemptEnded) -> None:
        started = self.spend.settle_attempt(entry.usage)
        self.calibration.apply_attempt(started, entry)
        self.recovery.end_attempt(entry)
        if entry.purpose not in ev.AUXILIARY_PURPOSES:
            self.turns.end_attempt(started, entry)
        if entry.accepted:
            self.conversation.allow_compaction()
            message = self.tool_calls.open_batch(entry)
            if has_content(message) or (entry.finish == "pause" and message.parts):
                self.conversation.append_message(message)

    def _flush_steering(self) -> None:
        if self.conversation.pending_steering and not self.tool_calls.batch:
            self.conversation.flush_steering()
            self.turns.discard_final_reply()
            self.tool_calls.mark_steered()
