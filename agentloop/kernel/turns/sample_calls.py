"""Sample calls, made when an upper bound would stop a run or lower its output token limit."""

from dataclasses import replace

from agentloop.events import AttemptEnded
from agentloop.kernel.budget.accounts import InsufficientBudget
from agentloop.kernel.budget.node_budget import NodeBudget
from agentloop.kernel.budget.sampling import SamplingPlan, may_overestimate, plan_sampling
from agentloop.kernel.model_calls.attempts import ModelCaller, ModelCallOutcome
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.termination import Termination


async def may_lower_output_limit(budget: NodeBudget, turn: PlannedRequest) -> bool:
    """Return whether a loose input bound makes the full output token limit unaffordable."""
    if not (budget.node.is_limited and may_overestimate(turn)):
        return False
    at_full_limit = replace(turn, min_output_tokens=turn.request.max_tokens)
    insufficient = await budget.find_insufficient_budget(at_full_limit)
    return insufficient is not None and insufficient.is_estimated


async def sample_before_turn(caller: ModelCaller) -> AttemptEnded | Termination | None:
    """Sample early, because a reply that a lowered limit truncates is paid for and discarded."""
    if any("model_calls" in limits for limits in caller.budget.node.list_limits()):
        return None  # the sample could use the last allowed call
    plan = plan_sampling(caller.models.current)
    outcome = await _run_sample(caller, plan and plan.make_optional())
    return None if isinstance(outcome, InsufficientBudget) else outcome


async def sample_before_stopping(
    caller: ModelCaller, insufficient: InsufficientBudget
) -> ModelCallOutcome:
    outcome = await _run_sample(caller, plan_sampling(caller.models.current))
    if isinstance(outcome, InsufficientBudget):
        return await caller.budget.refresh_spend(insufficient)
    return outcome or insufficient


async def _run_sample(caller: ModelCaller, plan: SamplingPlan | None) -> ModelCallOutcome | None:
    if plan is None:
        return None
    outcome = await caller.call_model(lambda: plan.planned)
    if isinstance(outcome, AttemptEnded) and outcome.fault is None:
        caller.journal.record_entries(plan.build_entry(outcome.reported_input or 0))
    return outcome
