"""Headroom: the part of a budget that is withheld for a wrap-up or for a parent's next call."""

from agentloop.kernel.budget.accounts import (
    Accounts,
    InsufficientBudget,
    compute_affordable_output_tokens,
)
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.state.window import get_unread_results
from agentloop.values.budget import Spend, add_spend, get_usage_spend

TOKENS_PER_RESULT = 320
"""The headroom for each tool result that is not read yet. A longer result may be truncated."""


def compute_request_headroom(
    config: RunConfig, builder: RequestBuilder, planned: PlannedRequest, accounts: Accounts
) -> Spend | None:
    """Return what must remain after `planned`: for a wrap-up, and for the turn after a sample."""
    wraps_up = bool(accounts and config.wrap_up and config.spec.tools)
    turn_count = builder.state.turns.count
    if planned.purpose == "sample":
        return _compute_sample_headroom(builder, planned, wraps_up and turn_count > 0)
    if not wraps_up or planned.purpose == "wrap_up":
        return None
    size = planned.size if planned.purpose == "turn" else builder.estimate_request()
    headroom = _compute_next_call_headroom(builder, size.high)
    if turn_count == 0 and planned.purpose == "turn":
        affordable = compute_affordable_output_tokens(accounts, planned, headroom)
        if isinstance(affordable, InsufficientBudget):
            return None  # a first turn is more useful than a wrap-up without any result
    return headroom


def compute_node_headroom(config: RunConfig, builder: RequestBuilder) -> Spend | None:
    """Return what other nodes must leave for this node's next call."""
    state = builder.state
    in_flight, batch = state.spend.in_flight, state.tool_calls.batch
    if state.stopped or (in_flight and in_flight.purpose == "wrap_up"):
        return None
    will_wrap_up = config.wrap_up and config.spec.tools and (state.turns.count or in_flight)
    if not (will_wrap_up or any(call.child_ids for call in batch)):
        return None
    if in_flight and in_flight.purpose != "sample":
        input_tokens = builder.estimate_reservation().high + in_flight.hold.output_tokens
        return _compute_next_call_headroom(builder, input_tokens)
    if batch:
        return _compute_next_call_headroom(builder, builder.estimate_reservation().high, len(batch))
    result_count = len(get_unread_results(state.conversation.window))
    return _compute_next_call_headroom(builder, _compute_truncated_bound(builder), result_count)


def _compute_sample_headroom(
    builder: RequestBuilder, sample: PlannedRequest, wraps_up: bool
) -> Spend:
    model = sample.model
    input_tokens = max(sample.best_case_input_tokens - sample.size.high, 0)
    output_tokens = max(
        min(model.compute_min_output_tokens(model.context_window), model.initial_output_limit),
        builder.state.turns.truncation.min_tokens,
    )
    headroom = get_usage_spend(model.compute_max_usage(input_tokens, output_tokens))
    if wraps_up:  # the wrap-up must be affordable even if the sample lowers no bound
        input_tokens = max(sample.best_case_input_tokens, _compute_truncated_bound(builder))
        add_spend(headroom, _compute_next_call_headroom(builder, input_tokens))
    return headroom


def _compute_next_call_headroom(
    builder: RequestBuilder, input_tokens: int, result_count: int = 1
) -> Spend:
    """Return the minimum spend of a call with `input_tokens` and `result_count` more results."""
    model = builder.model
    input_tokens += TOKENS_PER_RESULT * max(result_count, 1)
    output_tokens = min(model.compute_min_output_tokens(input_tokens), model.initial_output_limit)
    return get_usage_spend(model.compute_max_usage(input_tokens, output_tokens))


def _compute_truncated_bound(builder: RequestBuilder) -> int:
    """Return the input to reserve if the unread results may be truncated."""
    bound = builder.estimate_reservation().high
    if not get_unread_results(builder.state.conversation.window):
        return bound
    return min(bound, builder.compute_bound_without_last_batch())
