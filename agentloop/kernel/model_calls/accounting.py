"""The result of an attempt: its charge, and whether its reply enters the conversation."""

from dataclasses import replace
from decimal import Decimal

from agentloop.events import AttemptEnded, AttemptStarted, InputDropped
from agentloop.kernel.model_calls.input_truncation import CountAssessment, assess_input_count
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.model_limits import ModelLimits
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.state.history import assign_unique_call_ids
from agentloop.kernel.tokens.estimator import estimate_message
from agentloop.messages import Message, Reasoning, Text, ToolCall
from agentloop.provider import Fault, Finish
from agentloop.reply.accumulator import Accumulator
from agentloop.util.sanitization import sanitize_text
from agentloop.values.usage import Usage

NOT_SENT = Fault("connection", "The run stopped before the request was sent.", billable=False)

_NO_USAGE = Usage()
_NO_FINISH = Finish()
_FAULTS_WITH_FINAL_USAGE = ("bad_tool_call", "context_overflow", "state_rejected")


def build_attempt_result(
    builder: RequestBuilder,
    planned: PlannedRequest,
    started: AttemptStarted,
    reply: Accumulator,
    fault: Fault | None,
    is_interrupted: bool,
    first_chunk_seconds: float | None,
) -> tuple[AttemptEnded, InputDropped | None]:
    """This also runs while a cancellation propagates, so it calls none of the user's code."""
    message = reply.build_message()
    finish = None if is_interrupted else reply.finish
    last_finish = reply.last_finish or _NO_FINISH
    usage = _NO_USAGE
    if fault is None or fault.billable:
        is_final = reply.finish is not None or (
            fault is not None and fault.kind in _FAULTS_WITH_FINAL_USAGE
        )
        usage = _compute_charge(planned.model, started.hold, message, reply, is_final)

    count = reply.usage.input_tokens if reply.usage else 0
    assessment = CountAssessment(is_reliable=bool(count) and planned.purpose == "sample")
    if count and planned.purpose == "turn":
        is_edited = reply.is_context_edited or planned.model.info.edits_context
        assessment = CountAssessment() if is_edited else assess_input_count(builder, started, count)
    if finish in ("refusal", "content_filter") and fault is not None:
        fault = replace(fault, kind="refused")  # a later error must not cause a retry
    if assessment.context_window and fault is None and finish not in ("refusal", "content_filter"):
        problem = f"The server truncated the input to {count:,} tokens without an error."
        fault = Fault("context_overflow", problem, limit=assessment.context_window)

    accepted = planned.purpose == "turn" and fault is None and finish in ("stop", "pause", "length")
    if accepted and finish == "length":
        # A truncated reply is retried while the limit can grow. Then its complete calls still run.
        truncation = builder.state.turns.truncation.add_attempt(started)
        is_last_attempt = not started.lowered and (
            builder.model.compute_output_limit(planned.size, truncation) <= truncation.max_tokens
        )
        accepted = is_last_attempt and bool(message.calls)
    if accepted:
        message = _prepare_for_conversation(builder, message, usage)

    ended = AttemptEnded(
        purpose=planned.purpose,
        model=started.model,
        usage=usage,
        message=message,
        finish=finish,
        fault=fault,
        accepted=accepted,
        reported_input=count if assessment.is_reliable else None,
        sent=fault is not NOT_SENT,
        response_id=sanitize_text(last_finish.response_id),
        response_model=sanitize_text(last_finish.response_model),
        first_chunk_seconds=first_chunk_seconds,
    )
    if not assessment.is_truncated:
        return ended, None
    return ended, InputDropped(model=started.model, estimated=started.estimate, reported=count)


def _compute_charge(
    model: ModelLimits, reservation: Usage, message: Message, reply: Accumulator, is_final: bool
) -> Usage:
    """Return the reported usage, plus an upper bound of whatever it does not cover."""
    reported, is_empty = reply.usage or _NO_USAGE, not (message.parts or reply.withheld_length)
    input_tokens = reported.input_tokens or reservation.input_tokens
    output_tokens = reported.output_tokens
    if not is_final or not (output_tokens or (reported.input_tokens and is_empty)):
        bound = reservation.output_tokens
        if not model.info.hides_reasoning:
            bound = min(bound, _compute_output_bound(model, message) + reply.withheld_length)
        output_tokens = max(output_tokens, bound)
    estimated_tokens = input_tokens + output_tokens - reported.total_tokens
    usage = Usage(
        input_tokens,
        output_tokens,
        reported.cache_read_tokens,
        reported.cache_write_tokens,
        reported.reasoning_tokens,
        model_calls=1,
        cost_usd=reported.cost_usd,
        estimated_tokens=estimated_tokens,
    )
    get_price = model.info.price
    if get_price is None or (usage.cost_usd is not None and not estimated_tokens):
        return usage
    if reported.input_tokens:
        cost = get_price(input_tokens).compute_cost(usage)
    else:
        cost = model.compute_max_usage(input_tokens, output_tokens).cost_usd or Decimal(0)
    return replace(usage, cost_usd=max(cost, reported.cost_usd or cost))


def _compute_output_bound(model: ModelLimits, message: Message) -> int:
    if not message.parts:
        return 0
    parts = tuple([Text(p.text) if isinstance(p, Reasoning) else p for p in message.parts])
    size = estimate_message(Message("assistant", parts), model.name)
    return model.apply_correction_factor(size).high


def _prepare_for_conversation(builder: RequestBuilder, message: Message, usage: Usage) -> Message:
    message = assign_unique_call_ids(message, builder.state.tool_calls.results)
    states = [
        p.state for p in message.parts if isinstance(p, Text | Reasoning | ToolCall) and p.state
    ]
    if not states:
        return message
    prefix = builder.compute_prefix_digest() if any(state.bound for state in states) else None
    return replace(message, prefix=prefix, output_tokens=usage.output_tokens)
