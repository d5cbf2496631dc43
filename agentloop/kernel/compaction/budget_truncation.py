"""Truncation of the unread tool results, to make a model call affordable."""

from collections.abc import Callable
from dataclasses import replace

from agentloop.context import Size
from agentloop.kernel.budget.accounts import (
    InsufficientBudget,
    compute_affordable_output_tokens,
    is_within_fair_share,
)
from agentloop.kernel.budget.headroom import TOKENS_PER_RESULT
from agentloop.kernel.compaction.execution import record_compaction
from agentloop.kernel.compaction.media import select_media_to_omit
from agentloop.kernel.compaction.planning import allocate_result_lengths
from agentloop.kernel.model_calls.attempts import ModelCaller, ModelCallOutcome
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.state.window import get_unread_results
from agentloop.kernel.steps import CompactionPlan
from agentloop.messages import Message, ToolResult

_MIN_RESULT_TOKENS = 64  # about the size of a truncation marker


async def call_model_with_truncation(
    caller: ModelCaller, plan_request: Callable[[], PlannedRequest]
) -> ModelCallOutcome:
    """Other runs can spend while this call waits, so it may need more than one truncation."""
    while isinstance(outcome := await caller.call_model(plan_request), InsufficientBudget):
        if not await truncate_results_to_budget(caller, plan_request):
            break
    return outcome


async def truncate_results_to_budget(
    caller: ModelCaller, plan_request: Callable[[], PlannedRequest]
) -> bool:
    """Truncate as little as makes the call affordable. Return whether a result was truncated."""
    builder = caller.models.current
    if not (results := get_unread_results(builder.state.conversation.window)):
        return False
    accounts, planned = await caller.budget.load_accounts(), plan_request()
    # The saving from removing all results. A count or a sample may have put it below the estimate.
    batch_tokens = builder.estimate_reservation().high - builder.compute_bound_without_last_batch()
    allowance, guaranteed_tokens = batch_tokens, TOKENS_PER_RESULT * len(results)

    def plan_truncated() -> PlannedRequest:
        bound = planned.size.high - batch_tokens + allowance
        return replace(planned, size=Size(planned.size.likely, bound))

    while allowance > guaranteed_tokens and not is_within_fair_share(accounts, plan_truncated()):
        allowance = max(allowance * 7 // 8, guaranteed_tokens)
    while isinstance(
        compute_affordable_output_tokens(accounts, plan_truncated(), None), InsufficientBudget
    ):
        allowance = allowance * 7 // 8
        if allowance <= _MIN_RESULT_TOKENS * len(results):
            return False
    if allowance >= batch_tokens:
        return False

    def compute_text_bound(result: ToolResult) -> int:
        return builder.model.apply_correction_factor(builder.estimate_result_text(result)).high

    omitted_media, media_tokens = select_media_to_omit(
        results,
        allowance - _MIN_RESULT_TOKENS * len(results),
        lambda media: builder.estimate_addition(Message.user(media)).high,
    )
    lengths = allocate_result_lengths(results, allowance - media_tokens, compute_text_bound)
    plan = CompactionPlan(clipped=lengths, omitted_media=omitted_media)
    record_compaction(caller.journal, builder, plan, "budget")
    return bool(plan)
