"""Planning of a sample call: its billed input bounds the text that no reported count covers.

Tokenizers differ by a factor of 3 on digits or Chinese, so no estimate is both safe and tight.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

from agentloop.context import Size
from agentloop.events import Sampled
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.model_limits import MIN_OUTPUT_TOKENS
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.tokens.estimator import (
    estimate_message,
    estimate_request_overhead,
    get_billed_text,
    sum_sizes,
)
from agentloop.kernel.tokens.text import estimate_min_tokens, estimate_text
from agentloop.messages import Message
from agentloop.provider import Preamble, Request
from agentloop.util.serialization import dump_canonical_json

_SAFETY_MARGIN = 1.1
_MIN_TOKENS, _MAX_TOKENS, _SIZE_DIVISOR = 800, 4000, 10  # a tenth of the text's upper bound
_SLICE_BYTES = 32
_GOLDEN_RATIO = 0.6180339887  # its multiples do not align with the period of a repetitive text
_INPUT_MULTIPLE, _REPLY_TOKENS = 1.5, 1100  # a call is clearly affordable with this much budget
_INSTRUCTION = "Reply OK. Ignore this sample:\n"


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    scale: float
    """The size of the whole text divided by the sample's, by the largest of three measures."""

    @classmethod
    def from_text(cls, text: str, model: str) -> Self:
        data, size = text.encode(), estimate_text(text, model)
        tokens = min(max(size.high // _SIZE_DIVISOR, _MIN_TOKENS), _MAX_TOKENS)
        slice_count = ceil(len(data) * tokens / size.high / _SLICE_BYTES)
        if (stride := len(data) / slice_count) <= _SLICE_BYTES:
            return cls(text, 1)
        offsets = [
            int(index * stride + index * _GOLDEN_RATIO % 1 * (stride - _SLICE_BYTES))
            for index in range(slice_count)
        ]
        text = "".join(data[i : i + _SLICE_BYTES].decode(errors="ignore") for i in offsets)
        measures = zip(
            (*size, len(data)), (*estimate_text(text, model), len(text.encode())), strict=True
        )
        return cls(text, max(total / max(sampled, 1) for total, sampled in measures))

    def compute_bound(self, sample_tokens: int) -> int:
        """Return the upper bound of the whole text, given the count of the sample."""
        return ceil(sample_tokens * self.scale * _SAFETY_MARGIN)


@dataclass(frozen=True, slots=True)
class SamplingPlan:
    builder: RequestBuilder
    sample: Sample
    unsampled_size: Size
    """The next request without the text that is sampled."""
    min_input_tokens: int
    """The whole next request, by the tokenizer with the lowest count."""
    planned: PlannedRequest

    def make_optional(self) -> SamplingPlan | None:
        """Plan the sample before an affordable turn, which must stay affordable in any case."""
        bound = self.builder.estimate_reservation().high
        fixed_excess = self.unsampled_size.high - self.unsampled_size.likely  # tools and images
        excess = bound - self.min_input_tokens
        if not _is_far_above(bound, self.min_input_tokens) or 2 * fixed_excess > excess:
            return None
        total = self.planned.size.high + bound
        planned = replace(self.planned, best_case_input_tokens=total, is_optional=True)
        return replace(self, planned=planned)

    def build_entry(self, reported_tokens: int) -> Sampled:
        """`reported_tokens` is the input that the provider reported for the sample, or 0."""
        builder, bound = self.builder, self.builder.estimate_reservation().high
        if reported_tokens > estimate_min_tokens(self.sample.text, builder.model.name) / 2:
            sampled_bound = self.unsampled_size.high + self.sample.compute_bound(reported_tokens)
            bound = min(bound, sampled_bound)
        return Sampled(
            model=builder.model.name,
            high=bound,
            measured=builder.uncalibrated_size,
            basis=builder.prefix_id,
        )


def may_overestimate(turn: PlannedRequest) -> bool:
    """A fast precheck, which assumes that the uncounted text has no tokens."""
    baseline = turn.model.baseline
    counted = baseline.reported_tokens if baseline and baseline.prefix_id == turn.prefix_id else 0
    return _is_far_above(turn.size.high, counted)


def _is_far_above(bound: int, actual_tokens: int) -> bool:
    """Return whether the excess of `bound` would clearly pay for another call."""
    return bound - actual_tokens >= _INPUT_MULTIPLE * actual_tokens + _REPLY_TOKENS


def plan_sampling(builder: RequestBuilder) -> SamplingPlan | None:
    """Return `None` if even the lowest plausible count would not reduce the reservation."""
    model, state, size = builder.model, builder.state, builder.estimate_reservation()
    last_attempt = state.turns.last_attempt
    was_called = state.turns.count and last_attempt and last_attempt.model == model.name
    if was_called and model.baseline is None:
        return None  # the provider reports no usage
    if model.name in state.recovery.failed_sample_models:
        return None
    messages, unsampled_size = _get_uncounted_messages(builder)
    if not (text := "\n".join(filter(None, map(_render_as_template, messages)))):
        return None
    sample = Sample.from_text(text, model.name)
    min_tokens = sum(_estimate_min_tokens(builder, get_billed_text(m)) for m in messages)
    best_case = unsampled_size.high + min_tokens * _SAFETY_MARGIN + min_tokens / sample.scale
    best_case += 2 * MIN_OUTPUT_TOKENS
    if best_case >= size.high:
        return None
    message = Message.user(_INSTRUCTION + sample.text)
    overhead = estimate_request_overhead((), model.name)
    sample_size = sum_sizes([builder.estimate_message(message), overhead])
    # The settings are kept, because they may restrict where the text is processed.
    preamble = Preamble(settings=builder.preamble.settings)
    max_tokens = min(MIN_OUTPUT_TOKENS, model.initial_output_limit)
    min_input_tokens = unsampled_size.likely + min_tokens
    planned = PlannedRequest(
        "sample",
        model,
        Request(preamble, (message,), max_tokens, is_sample=True),
        model.calibrate_size(sample_size),
        max_tokens,
        sample_size,
        best_case_input_tokens=int(max(best_case, _INPUT_MULTIPLE * min_input_tokens)),
    )
    return SamplingPlan(builder, sample, unsampled_size, min_input_tokens, planned)


def _estimate_min_tokens(builder: RequestBuilder, text: str) -> int:
    """A context strategy with its own estimate is assumed to know the tokenizer."""
    message, model = Message.user(text), builder.model.name
    size = builder.estimate_message(message)
    is_default_estimate = size == estimate_message(message, model)
    return estimate_min_tokens(text, model) if is_default_estimate else size.likely


def _get_uncounted_messages(builder: RequestBuilder) -> tuple[list[Message], Size]:
    """Return the messages that no count or sample covers, and the request's size without them."""
    baseline = builder.sample_baseline or builder.model.baseline
    is_extension = baseline and baseline.prefix_id == builder.prefix_id
    covered_tokens = baseline.uncalibrated_size.high if baseline and is_extension else 0
    framing = builder.estimate_message(Message.user(""))
    estimate, bound = builder.uncalibrated_size
    messages, preceding_tokens = [], bound
    for message in reversed([Message.user(builder.preamble.instructions), *builder.messages]):
        size = builder.estimate_message(message)
        if (preceding_tokens := preceding_tokens - size.high) < covered_tokens:
            break
        text_size = builder.estimate_message(Message.user(get_billed_text(message)))
        text_size = min(text_size, size, key=lambda size: size.high)
        estimate += framing.likely - text_size.likely
        bound += framing.high - text_size.high
        messages.append(message)
    remainder = Size(estimate, bound)
    remainder = builder.model.calibrate_size(remainder, builder.prefix_id, builder.sample_baseline)
    return messages[::-1], remainder


def _render_as_template(message: Message) -> str:
    """Some chat templates serialize a result as a JSON string, which takes more tokens."""
    text = get_billed_text(message)
    return dump_canonical_json(text) if message.role == "tool" else text
