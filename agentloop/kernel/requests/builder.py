"""Construction of requests from a node's context window.

Each message is projected, estimated and hashed once, so a turn costs only its new messages.
"""

from dataclasses import replace
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from agentloop.context import ContextStrategy, Size
from agentloop.kernel.component_errors import CONTEXT_BOUNDARY
from agentloop.kernel.requests.model_limits import ModelLimits
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.requests.preamble import CompiledPreamble
from agentloop.kernel.state.history import replace_parts
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.window import WindowItem
from agentloop.kernel.tokens.calibration import TokenBaseline
from agentloop.kernel.tokens.estimator import sum_sizes
from agentloop.messages import Media, Message, Opaque, Part, Reasoning, ToolResult
from agentloop.provider import Request

_WRAP_UP_NOTICE = Message.user(
    "<notice>The budget is used up, and no more tools can be called. Give your best final answer "
    "now from what you know, and say what is unfinished.</notice>"
)


class RequestBuilder:
    """Builds and estimates the requests of one node for one model."""

    def __init__(
        self, model: ModelLimits, compiled_preamble: CompiledPreamble, strategy: ContextStrategy
    ) -> None:
        self.model, self.state, self.strategy = model, model.state, strategy
        self.preamble, self._compiled_preamble = compiled_preamble.preamble, compiled_preamble
        self._cache_key: tuple[int, str] | None = None
        self._hashed_count = 0
        self.uncalibrated_size = Size(0, 0)
        """The whole request, by the context strategy alone."""

    @property
    def prefix_id(self) -> str:
        """Equal for requests that extend one another."""
        return f"{self._compiled_preamble.digest[:12]}:{self.state.conversation.rewrite_count}"

    @property
    def sample_baseline(self) -> TokenBaseline | None:
        baseline = self.state.calibration.sample_baselines.get(self.model.name)
        return baseline if baseline and baseline.prefix_id == self.prefix_id else None

    def plan_turn(self) -> PlannedRequest:
        size, model, truncation = self.estimate_request(), self.model, self.state.turns.truncation
        max_tokens = model.compute_output_limit(size, truncation)
        request = Request(self.preamble, tuple(self.messages), max_tokens, memo=self._memo)
        size = self.estimate_reservation(size)
        min_tokens = max(model.compute_min_output_tokens(size.likely), truncation.min_tokens)
        min_tokens = min(min_tokens, max_tokens)
        return PlannedRequest(
            "turn", model, request, size, min_tokens, self.uncalibrated_size, self.prefix_id
        )

    def plan_wrap_up(self) -> PlannedRequest:
        """Neither the notice nor the reply enters the conversation, so the run can be resumed."""
        model = self.model
        size = sum_sizes([self.estimate_reservation(), self.estimate_addition(_WRAP_UP_NOTICE)])
        max_tokens = model.compute_output_limit(size, self.state.turns.truncation)
        messages = (*self.messages, _WRAP_UP_NOTICE)
        request = Request(self.preamble, messages, max_tokens, allow_tools=False)
        min_tokens = min(model.compute_min_output_tokens(size.likely), max_tokens)
        return PlannedRequest("wrap_up", model, request, size, min_tokens, size)

    def estimate_message(self, message: Message) -> Size:
        with CONTEXT_BOUNDARY:
            estimate, bound = self.strategy.estimate(message, self.model.name)
            return Size(int(estimate), int(max(estimate, bound)))

    def estimate_addition(self, message: Message) -> Size:
        """Estimate a message that no reported count covers, with the correction factor."""
        return self.model.apply_correction_factor(self.estimate_message(message))

    def estimate_request(self) -> Size:
        self._sync_with_window()
        return self.model.calibrate_size(self.uncalibrated_size, self.prefix_id)

    def estimate_reservation(self, size: Size | None = None) -> Size:
        """Return the request's size for a budget. A sample may have lowered its upper bound."""
        size = size or self.estimate_request()
        if (baseline := self.sample_baseline) is None:
            return size
        bound = self.model.calibrate_size(self.uncalibrated_size, self.prefix_id, baseline).high
        return Size(min(size.likely, bound), bound)

    def estimate_last_batch(self) -> Size:
        self._sync_with_window()
        window = self.state.conversation.window
        pairs = zip(reversed(window), reversed(self.item_sizes), strict=True)
        return next(size for item, size in pairs if item.message.role == "tool")

    def compute_bound_without_last_batch(self) -> int:
        """Truncating the last batch invalidates any sample or count that included it."""
        batch, total = self.estimate_last_batch(), self.uncalibrated_size
        remainder = Size(total.likely - batch.likely, total.high - batch.high)
        prefix_id = "" if self.state.calibration.covers_last_batch else self.prefix_id
        return self.model.calibrate_size(remainder, prefix_id).high

    def estimate_result_tokens(self, result: ToolResult) -> int:
        """Estimate the text of `result` conservatively, because no provider has counted it yet."""
        size = self.estimate_result_text(result)
        return max(size.likely, size.high * 2 // 3)

    def estimate_result_text(self, result: ToolResult) -> Size:
        return self.estimate_message(Message("tool", (replace(result, media=()),)))

    def estimate_media(self, media: Media) -> Size:
        return self.estimate_message(Message.user(media))

    def estimate_window_tokens(self, items: list[WindowItem]) -> int:
        """Approximate `estimate_request().likely` for a context window that holds `items`."""
        pairs = zip(self.state.conversation.window, self.item_sizes, strict=True)
        known = {id(item.message): size for item, size in pairs}
        sizes = [known.get(id(i.message)) or self.estimate_message(i.message) for i in items]
        change = sum(size.likely for size in sizes) - sum(size.likely for size in self.item_sizes)
        current = self.uncalibrated_size.likely
        return (current + change) * self.estimate_request().likely // max(current, 1)

    def compute_prefix_digest(self) -> str:
        """Return a digest of the preamble and all messages projected so far."""
        for message in self.messages[self._hashed_count :]:
            self._hash.update(to_json(message))
        self._hashed_count = len(self.messages)
        return self._hash.hexdigest()[:32]

    def _sync_with_window(self) -> None:
        conversation = self.state.conversation
        if self._cache_key != (cache_key := (conversation.edit_count, self.model.info.issuer)):
            self._reset_cache()
            self._cache_key = cache_key
        for item in conversation.window[len(self.item_sizes) :]:
            message = self._project_message(item.message)
            size = Size(0, 0)
            if message.parts:
                self.messages.append(message)
                size = self.estimate_message(message)
            self.item_sizes.append(size)
            self.uncalibrated_size = sum_sizes([self.uncalibrated_size, size])

    def _reset_cache(self) -> None:
        self.messages: list[Message] = []
        self.item_sizes: list[Size] = []
        """One for each item of the context window."""
        instructions = self.estimate_message(Message.user(self.preamble.instructions))
        overhead = self._compiled_preamble.estimate_overhead(self.model.name)
        self.uncalibrated_size = sum_sizes([instructions, overhead])
        self.has_opaque_state = False
        self._memo: dict[object, Any] = {}
        self._hash = sha256(self._compiled_preamble.digest.encode())
        self._hashed_count = 0

    def _project_message(self, message: Message) -> Message:
        """Remove opaque state that another vendor issued, or that is bound to another prefix."""
        if message.role != "assistant":
            return message
        is_same_prefix = message.prefix is not None and (
            message.prefix == self.compute_prefix_digest()
        )

        def is_valid(state: Opaque | None) -> bool:
            if state is None or state.issuer != self.model.info.issuer:
                return False
            return is_same_prefix or not state.bound

        parts: list[Part] = []
        has_opaque_state = False
        for part in message.parts:
            assert not isinstance(part, (Media, ToolResult))
            if is_valid(part.state):
                has_opaque_state = True
                parts.append(part)
            elif not isinstance(part, Reasoning):
                parts.append(replace(part, state=None) if part.state else part)
        self.has_opaque_state |= has_opaque_state
        if message.output_tokens and not has_opaque_state:
            message = replace(message, output_tokens=0)
        return replace_parts(message, parts)


class ModelChain:
    """The request builders of a node's own model and of its fallbacks."""

    def __init__(self, builders: list[RequestBuilder], state: NodeState) -> None:
        self.builders, self._state = builders, state

    @property
    def current(self) -> RequestBuilder:
        return self.builders[self._state.recovery.model_index]

    @property
    def has_fallback(self) -> bool:
        return self._state.recovery.fallback_count < len(self.builders) - 1

    @property
    def next_index(self) -> int:
        return (self._state.recovery.model_index + 1) % len(self.builders)
