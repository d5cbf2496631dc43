"""The `Generate` step: request the next reply."""

from agentloop.kernel.budget.accounts import InsufficientBudget
from agentloop.kernel.budget.token_count import count_request_tokens
from agentloop.kernel.compaction.budget_truncation import call_model_with_truncation
from agentloop.kernel.model_calls.attempts import ModelCallOutcome
from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.state.tool_calls import ToolCallState
from agentloop.kernel.steps import Generate, Stop
from agentloop.kernel.terminations import build_overflow_termination
from agentloop.kernel.turns.sample_calls import (
    may_lower_output_limit,
    sample_before_stopping,
    sample_before_turn,
)
from agentloop.kernel.turns.wrap_up import stop_for_budget, stop_run
from agentloop.termination import Termination


async def generate_turn(run: NodeRun, step: Generate) -> None:
    builder, caller = run.models.current, run.model_caller
    planned, model = builder.plan_turn(), builder.model
    needs_tighter_bound = await may_lower_output_limit(run.budget, planned)
    if step.is_oversized or needs_tighter_bound:
        planned = await count_request_tokens(run.journal, planned)
    outcome: ModelCallOutcome
    is_counted = planned.has_exact_count
    if step.is_oversized and is_counted and planned.size.likely > model.max_input_tokens:
        window = min(model.context_window, model.max_context or model.context_window)
        outcome = build_overflow_termination(planned.size.likely, window)
    elif needs_tighter_bound and not is_counted and (sample := await sample_before_turn(caller)):
        outcome = sample
    elif not run.config.wrap_up and _follows_delegation(run.state.tool_calls):
        # Children leave headroom for this call, but not for results of any length.
        outcome = await call_model_with_truncation(caller, builder.plan_turn)
    else:
        outcome = await caller.call_model(builder.plan_turn, planned)
    if isinstance(outcome, InsufficientBudget) and outcome.is_estimated:
        outcome = await sample_before_stopping(caller, outcome)
    if isinstance(outcome, InsufficientBudget):
        await stop_for_budget(run, outcome)
    elif isinstance(outcome, Termination):
        await stop_run(run, Stop(outcome))


def _follows_delegation(tool_calls: ToolCallState) -> bool:
    return any(call.child_ids for batch in tool_calls.finished_batches[-1:] for call in batch)
