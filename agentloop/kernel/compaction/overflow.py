"""The step after a server has rejected a request as too large, in tokens or in bytes."""

from agentloop.events import LimitLearned
from agentloop.kernel.compaction.media import halve_media_bytes
from agentloop.kernel.compaction.planning import plan_compaction
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.model_limits import MIN_OUTPUT_TOKENS, ModelLimits
from agentloop.kernel.state.history import strip_media
from agentloop.kernel.steps import Compact, CompactionPlan, Generate, Record, Step, Stop
from agentloop.kernel.terminations import build_overflow_termination
from agentloop.provider import Fault

_MAX_BYTE_REDUCTIONS = 24


def select_size_reduction(builder: RequestBuilder, fault: Fault) -> Step | None:
    """Return `None` if `fault` is not about size, or if no compaction reduces the bytes."""
    if fault.kind == "request_too_large":
        return _reduce_bytes(builder)
    return _reduce_tokens(builder, fault) if fault.kind == "context_overflow" else None


def _reduce_bytes(builder: RequestBuilder) -> Step | None:
    """Media goes first. A byte limit says nothing about the context window, so none is learned."""
    window = builder.state.conversation.window
    if omitted_media := halve_media_bytes(window):
        return Compact(CompactionPlan(omitted_media=omitted_media), "reactive")
    if any(not item.is_pinned and strip_media(item.message) != item.message for item in window):
        return None  # the media is in the history's user messages, which `Stripped` covers
    has_attempts_left = builder.state.recovery.byte_overflow_count <= _MAX_BYTE_REDUCTIONS
    plan = plan_compaction(builder, builder.estimate_request().likely)
    return Compact(plan, "reactive") if plan and has_attempts_left else None


def _reduce_tokens(builder: RequestBuilder, fault: Fault) -> Step:
    model, state = builder.model, builder.state
    attempt = state.turns.last_attempt
    assert attempt is not None
    input_tokens, max_tokens = fault.input_tokens or attempt.estimate, attempt.hold.output_tokens
    if state.recovery.overflow_count > model.tuning.overflow_retries:
        return Stop(build_overflow_termination(input_tokens, fault.limit or model.context_window))
    if window := _infer_context_window(model, fault, input_tokens, max_tokens):
        return Record([LimitLearned(model=model.name, key="context_window", tokens=window)])
    # The server gave no token count, so reduce the larger of the input and the output.
    plan = _plan_smaller_input(builder, input_tokens)
    if plan and input_tokens >= max_tokens:
        return Compact(plan, "reactive")
    if max_tokens > MIN_OUTPUT_TOKENS:
        limit = max(max_tokens // 4, MIN_OUTPUT_TOKENS)
        return Record([LimitLearned(model=model.name, key="max_output_tokens", tokens=limit)])
    return Stop(build_overflow_termination(input_tokens, model.context_window))


def _infer_context_window(
    model: ModelLimits, fault: Fault, input_tokens: int, max_tokens: int
) -> int | None:
    """Return `None` unless the server gave a token count, in `fault` or for an earlier request."""
    if fault.limit:
        return min(fault.limit, model.context_window)
    total = input_tokens + max_tokens
    accepted_tokens = model.baseline.reported_tokens if model.baseline else 0
    if accepted_tokens >= input_tokens / 2:
        window = max(accepted_tokens, total // 4)
    elif fault.input_tokens or accepted_tokens:
        window = total // 2
    else:
        return None
    return max(min(window, model.context_window), 4 * MIN_OUTPUT_TOKENS)


def select_step_after_overflow(builder: RequestBuilder) -> Step:
    """Continue after a `LimitLearned` entry for an overflow."""
    model, size, turns = builder.model, builder.estimate_request(), builder.state.turns
    started, ended = turns.last_attempt, turns.unaccepted_attempt
    assert started is not None and ended is not None and ended.fault
    input_tokens = ended.fault.input_tokens or size.likely
    max_tokens = model.compute_output_limit(size, turns.truncation)
    has_lower_limit = max_tokens < started.hold.output_tokens
    is_first_overflow = builder.state.recovery.overflow_count == 1
    if has_lower_limit and input_tokens <= model.max_input_tokens and is_first_overflow:
        return Generate()  # the output token limit alone may have caused the overflow
    if plan := _plan_smaller_input(builder, input_tokens):
        return Compact(plan, "reactive")
    if has_lower_limit and input_tokens < model.context_window:
        return Generate()
    return Stop(build_overflow_termination(input_tokens, model.context_window))


def _plan_smaller_input(builder: RequestBuilder, input_tokens: int) -> CompactionPlan:
    """Each consecutive overflow halves the target."""
    # Convert the target from the server's count to the scale of the estimate.
    target = min(builder.model.max_input_tokens, input_tokens) * builder.estimate_request().likely
    target //= max(input_tokens, 1) * 2 ** (builder.state.recovery.overflow_count - 1)
    return plan_compaction(builder, target)
