"""One node's position in its recorded steps, and their comparison with the actual steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from agentloop.events import ModelFacts
from agentloop.provider import Preamble
from agentloop.testing.transcripts import steps as st
from agentloop.testing.transcripts.builder import TranscriptBuilder
from agentloop.testing.transcripts.replay.diff import format_diff
from agentloop.testing.transcripts.replay.matching import are_steps_equivalent
from agentloop.testing.verification import ScriptError
from agentloop.values.usage import Price

_EXECUTED_STATUSES = ("ok", "error", "timeout", "unknown")


class ReplayCursor:
    """A request matches if all steps that were added since the previous request match."""

    def __init__(self, key: str, recorded: Sequence[st.Step], builder: TranscriptBuilder) -> None:
        self._key, self._recorded, self._builder = key, recorded, builder
        self._recorded_index = self._actual_index = 0
        self._request_count = self._count_index = 0
        self.error: ScriptError | None = None
        self._results = {step.call: step for step in recorded if isinstance(step, st.Result)}
        self._replayed_results: dict[int, st.Result] = {}
        offers = [step for step in recorded if isinstance(step, st.Offer)]
        self._has_offers = bool(offers)
        self.tool_schemas = {schema.name: schema for offer in offers for schema in offer.tools}
        self.timed_out_tools = {
            result.tool for result in self._results.values() if result.status == "timeout"
        }
        self.has_retry_storm = any(
            isinstance(step, st.Stop) and step.kind == "retry_storm" for step in recorded
        )

    def get_model_name(self) -> str:
        """Return the name of the model that produced the next answer."""
        upcoming = self._recorded[: self._find_next_answer()]
        return next(
            (step.model for step in reversed(upcoming) if isinstance(step, st.Setup)), "unknown"
        )

    def get_model_facts(self, name: str) -> ModelFacts:
        recorded_facts = (step.facts for step in self._recorded if isinstance(step, st.Model))
        unknown = ModelFacts(name=name)
        facts = next((facts for facts in recorded_facts if facts.name == name), unknown)
        usages = [step.usage for step in self._recorded if isinstance(step, st.Stop)]
        if facts == unknown and all(u.cost_usd is not None or not u.model_calls for u in usages):
            # `describe` failed as the run opened. A usd limit needs a price; answers have the cost.
            return replace(facts, price=Price(0, 0))
        return facts

    def take_token_count(self) -> int | None:
        upcoming = self._recorded[self._recorded_index : self._find_next_answer()]
        counts = [step.tokens for step in upcoming if isinstance(step, st.Count)]
        self._count_index += 1
        return counts[min(self._count_index, len(counts)) - 1] if counts else None

    def take_answer(self, preamble: Preamble) -> st.Answer:
        if self._has_offers:
            self._builder.add_preamble(preamble)
        self._request_count += 1
        end = self._find_next_answer()
        self._compare_steps(
            f"Request {self._request_count}", end, [_build_request_marker(self._builder.purpose)]
        )
        answer = self._recorded[end]
        assert isinstance(answer, st.Answer)
        self._recorded_index, self._actual_index = end + 1, len(self._builder.steps)
        self._count_index = 0
        return answer

    def take_result(self, call_id: str) -> st.Result:
        call_number = self._builder.call_numbers[call_id]
        result = self._results.get(call_number)
        if result is None or result.status not in _EXECUTED_STATUSES:
            outcome = f"was {result.status}" if result else "has no result"
            self._raise_mismatch(
                f"Call {call_number} of node {self._key} runs, but in the transcript it {outcome}."
            )
        self._replayed_results[call_number] = replace(result, order=0)
        return result

    def check_termination(self) -> None:
        self._compare_steps(
            "The termination", self._find_next_answer(), _build_stop_marker(self._builder.steps)
        )

    def _find_next_answer(self) -> int:
        steps = self._recorded
        indexes = (
            index
            for index in range(self._recorded_index, len(steps))
            if isinstance(steps[index], st.Answer)
        )
        return next(indexes, len(steps))

    def _compare_steps(self, subject: str, end: int, actual_next: list[object]) -> None:
        expected: list[object] = [
            *_select_request_steps(self._recorded[self._recorded_index : end])
        ]
        match self._recorded[end : end + 1]:
            case [st.Answer(purpose=purpose)]:
                expected.append(_build_request_marker(purpose))
            case _:
                expected += _build_stop_marker(self._recorded)
        actual: list[object] = [
            self._replayed_results.get(step.call, step) if isinstance(step, st.Result) else step
            for step in _select_request_steps(self._builder.steps[self._actual_index :])
        ]
        actual += actual_next
        if expected != actual and not are_steps_equivalent(expected, actual):
            heading = f"{subject} of node {self._key} differs from the transcript:"
            self._raise_mismatch("\n".join([heading, *format_diff(expected, actual)]))

    def _raise_mismatch(self, message: str) -> NoReturn:
        self.error = self.error or ScriptError(message)
        raise self.error


def _select_request_steps(steps: Sequence[st.Step]) -> list[st.RequestStep]:
    request_steps = (step for step in steps if isinstance(step, st.RequestStep))
    return [
        replace(step, order=0) if isinstance(step, st.Result) else step for step in request_steps
    ]


def _build_request_marker(purpose: str) -> dict[str, str]:
    return {"type": "request", "purpose": purpose}


def _build_stop_marker(steps: Sequence[st.Step]) -> list[object]:
    return [{"type": "stop", "kind": step.kind} for step in steps[-1:] if isinstance(step, st.Stop)]
