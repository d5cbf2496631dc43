"""Converts one node's journal entries to the steps of a transcript."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, assert_never

from agentloop import events as ev
from agentloop.messages import Media, Message, Text
from agentloop.nodes.spec import READ_RESULT
from agentloop.provider import Fault, ModelSettings, Preamble
from agentloop.store import Store
from agentloop.testing.transcripts import steps as st
from agentloop.testing.transcripts.json_format import render_json
from agentloop.util.serialization import compute_digest
from agentloop.values.usage import Usage

_RECORDED_SETTINGS = [
    f.name for f in fields(ModelSettings) if f.repr
]  # the others may contain keys
_LOW_COUNT_MARGIN = 200  # tokens
_FORMAT_1_UNSENT_FAULT = Fault(
    "connection", "The run stopped before the request was sent.", billable=False
)
"""How release 0.1.0, whose `AttemptEnded` has no `sent` field, stored an unsent request."""


class TranscriptBuilder:
    """Omits timestamps, run ids and tracebacks, and sorts results in call order."""

    def __init__(self, order_counter: Iterator[int]) -> None:
        self._order_counter = order_counter
        self.steps: list[st.Step] = []
        self.purpose: ev.Purpose = "turn"
        """The purpose of the latest attempt."""
        self.call_numbers: dict[str, int] = {}
        """The 1-based index of each tool call, by call id."""
        self._latest_steps: dict[object, st.Step] = {}
        self._preamble: Preamble | None = None
        self._first_turn_index: int | None = None  # of the first answer since the run was opened
        self._attempt: ev.AttemptStarted | None = None
        self._input_counts: dict[str, int] = {}  # the latest, by the request's prefix id
        self._truncated_results: list[tuple[st.Result, str]] = []

    def apply_entry(self, entry: ev.Entry) -> None:
        add_step = self.steps.append
        match entry:
            case ev.RunStarted():
                add_step(_build_task(entry))
            case ev.RunOpened():
                self._apply_run_opened(entry)
            case ev.AttemptStarted():
                self.purpose, self._attempt = entry.purpose, entry
            case ev.AttemptEnded():
                self._apply_attempt_ended(entry)
            case ev.AttemptDiscarded():
                if entry.delay and isinstance(last := self.steps[-1], st.Answer):
                    last.waited = True
            case ev.CallFinished():
                self._apply_call_finished(entry)
            case ev.Corrected():
                add_step(st.Edit("correction", entry.problem))
            case ev.Noticed():
                add_step(st.Edit("notice", entry.text))
            case ev.Steered():
                add_step(st.Edit("steering", entry.text))
            case ev.Stripped():
                add_step(st.Edit("stripped", entry.what))
            case ev.Compacted():
                add_step(st.Edit("compaction", _format_compaction(entry)))
            case ev.ApprovalAnswered(decision=decision):
                verdict = "approved" if decision.approved else "denied"
                add_step(
                    st.Note(
                        "approval", f"call {self.call_numbers[decision.call.call_id]} {verdict}"
                    )
                )
            case ev.RunStopped():
                add_step(
                    st.Stop(
                        kind=entry.termination.kind, usage=entry.usage, artifacts=entry.artifacts
                    )
                )
            case (
                ev.CallStarted()
                | ev.ApprovalRequested()
                | ev.LimitLearned()
                | ev.Sampled()
                | ev.InputDropped()
                | ev.BudgetWarning()
                | ev.Overspent()
                | ev.LoopWarning()
            ):
                pass
            case _:
                assert_never(entry)

    def add_model(self, facts: ev.ModelFacts) -> None:
        step = st.Model(facts=facts)
        known = self._latest_steps.setdefault((st.Model, facts.name), step)
        if known is step:
            self.steps.append(step)
        elif isinstance(known, st.Model) and known.facts == ev.ModelFacts(name=facts.name):
            known.facts = facts  # the earlier call of `describe` failed

    def add_preamble(self, preamble: Preamble) -> None:
        if self.purpose not in ev.AUXILIARY_PURPOSES and preamble is not self._preamble:
            self._preamble = preamble
            tools = tuple(tool for tool in preamble.tools if tool.name != READ_RESULT)
            offer = st.Offer(settings=_get_explicit_settings(preamble.settings), tools=tools)
            # An attempt that failed in `describe` has an answer, but never reached `stream`.
            self._add_if_changed(offer, self._first_turn_index)

    async def load_full_results(self, store: Store, root_id: str) -> None:
        while self._truncated_results:
            result, key = self._truncated_results[-1]
            result.text = await store.get_text(root_id, key) or result.text
            self._truncated_results.pop()

    def _add_if_changed(self, step: st.Step, index: int | None = None) -> None:
        if self._latest_steps.get(type(step)) != step:
            self._latest_steps[type(step)] = step
            self.steps.insert(len(self.steps) if index is None else index, step)

    def _apply_run_opened(self, entry: ev.RunOpened) -> None:
        self._first_turn_index = None
        for facts in entry.models:
            self.add_model(facts)
        limits = ", ".join(f"{key}={limit}" for key, limit in sorted(entry.limits.items()))
        self._add_if_changed(st.Note("limits", limits))
        self._add_if_changed(
            st.Setup(model=entry.model, instructions=entry.instructions, tools=entry.tools)
        )

    def _apply_attempt_ended(self, entry: ev.AttemptEnded) -> None:
        for call in entry.message.calls if entry.accepted else ():
            self.call_numbers[call.id] = len(self.call_numbers) + 1
        fault = entry.fault and replace(entry.fault, retry_after=None)
        if entry.finish or (fault and not _is_unsent(entry)):  # else it was interrupted
            if self._first_turn_index is None and entry.purpose not in ev.AUXILIARY_PURPOSES:
                self._first_turn_index = len(self.steps)
            answer = st.Answer(
                purpose=entry.purpose,
                parts=entry.message.parts,
                finish=entry.finish,
                fault=fault,
                usage=_get_reported_usage(entry),
                context_edited=self._track_input_count(entry),
                order=next(self._order_counter),
            )
            self.steps.append(answer)

    def _track_input_count(self, entry: ev.AttemptEnded) -> bool:
        """Return whether the run relied on a count that a replay could mistake for truncation."""
        if entry.purpose != "turn" or entry.reported_input is None or self._attempt is None:
            return False
        previous_count = self._input_counts.get(self._attempt.basis, 0)
        self._input_counts[self._attempt.basis] = entry.reported_input
        is_far_below = 2 * entry.reported_input + _LOW_COUNT_MARGIN < self._attempt.estimate
        return is_far_below or entry.reported_input <= previous_count

    def _apply_call_finished(self, entry: ev.CallFinished) -> None:
        tool_result = entry.result
        result = st.Result(
            call=self.call_numbers[tool_result.call_id],
            tool=tool_result.tool,
            status=tool_result.status,
            text=tool_result.text,
            media=tool_result.media,
            artifacts=entry.artifacts,
            evidence=entry.evidence,
            order=next(self._order_counter),
        )
        if entry.text_key is not None:
            self._truncated_results.append((result, entry.text_key))
        index = len(self.steps)
        while (
            isinstance(previous := self.steps[index - 1], st.Result) and previous.call > result.call
        ):
            index -= 1
        self.steps.insert(index, result)


def _build_task(entry: ev.RunStarted) -> st.Task:
    return st.Task(
        agent=entry.name,
        history=_summarize_history(entry.history) if entry.history else "",
        context=_format_message(entry.context) if entry.context else "",
        prompt=_format_message(entry.prompt),
    )


def _summarize_history(history: Sequence[Message]) -> str:
    digest = compute_digest(render_json([(message.role, message.parts) for message in history]))
    return f"{len(history)} messages, digest {digest[:12]}"


def _format_message(message: Message) -> str:
    return "\n".join(
        part.text
        if isinstance(part, Text)
        else f"[{part.media_type} {compute_digest(part.data)[:12]}]"
        for part in message.parts
        if isinstance(part, Text | Media)
    )


def _get_explicit_settings(settings: ModelSettings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in _RECORDED_SETTINGS}
    return {name: value for name, value in values.items() if value not in (None, ())}


def _format_compaction(entry: ev.Compacted) -> str:
    """Return the text of a compaction step, which is part of the stored format."""
    action = "dropped" if entry.summary is None else "summarised"
    media_count = sum(len(indexes) for _, indexes in entry.omitted_media)
    return (
        f"{entry.trigger}: {entry.dropped} messages {action}, stubbed up to {entry.stubbed}, "
        f"{len(entry.clipped)} results cut"
    ) + (f", {media_count} media omitted" if media_count else "")


def _is_unsent(entry: ev.AttemptEnded) -> bool:
    return not entry.sent or entry.fault == _FORMAT_1_UNSENT_FAULT


def _get_reported_usage(entry: ev.AttemptEnded) -> Usage | None:
    """Return the charged usage without its estimated part, which a replay estimates again."""
    usage = entry.usage
    if not (reported_tokens := usage.total_tokens - usage.estimated_tokens):
        return None
    if usage.estimated_tokens:
        input_tokens = usage.input_tokens if reported_tokens >= usage.input_tokens else 0
        usage = replace(
            usage,
            input_tokens=input_tokens,
            output_tokens=reported_tokens - input_tokens,
            cost_usd=None,
        )
    return replace(usage, model_calls=0, estimated_tokens=0)
