"""The `Stop` step, and the wrap-up: one last reply when a limit stops the run."""

from math import inf

from agentloop.events import CallFinished
from agentloop.kernel.budget.accounts import InsufficientBudget
from agentloop.kernel.compaction.budget_truncation import (
    call_model_with_truncation,
    truncate_results_to_budget,
)
from agentloop.kernel.compaction.execution import record_compaction
from agentloop.kernel.compaction.planning import plan_compaction
from agentloop.kernel.model_calls.attempts import ModelCaller
from agentloop.kernel.next_step import build_turn_limit_termination
from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.state.result import iter_pending_calls
from agentloop.kernel.steps import Stop
from agentloop.termination import TerminationKind

_OVERRIDDEN_BY_BUDGET = (
    TerminationKind.MAX_TURNS,
    TerminationKind.LOOP_DETECTED,
    TerminationKind.RETRY_STORM,
)


async def stop_run(run: NodeRun, step: Stop) -> None:
    """Terminate the run. If the budget would also have stopped it, report the budget."""
    kind = step.termination.kind
    if kind in _OVERRIDDEN_BY_BUDGET and (
        insufficient := await run.budget.find_insufficient_budget(run.models.current.plan_turn())
    ):
        await stop_for_budget(run, insufficient)
    elif kind == TerminationKind.MAX_TURNS and await _request_wrap_up(run.model_caller):
        run.controller.terminate_run(build_turn_limit_termination(run.state, run.config))
    else:
        run.controller.terminate_run(step.termination, step.output)


async def stop_for_budget(run: NodeRun, insufficient: InsufficientBudget) -> None:
    if await _request_wrap_up(run.model_caller):
        insufficient = await run.budget.refresh_spend(insufficient)
    run.controller.terminate_run(insufficient.build_termination())


async def _request_wrap_up(caller: ModelCaller) -> bool:
    """Request a last reply without tools. Return false if the node takes no wrap-up now."""
    journal, config, builder = caller.journal, caller.config, caller.models.current
    state, turns = journal.state, journal.state.turns
    if not config.should_wrap_up(turns.count) or turns.is_wrapped_up:
        return False
    if any(iter_pending_calls(state)) or turns.count >= config.limits.get("turns", inf):
        return False
    for call in [call for call in state.tool_calls.batch if not call.finished]:
        journal.record_entries(CallFinished(result=call.build_placeholder_result()))
    if builder.estimate_request().likely > (limit := builder.model.max_input_tokens):
        record_compaction(journal, builder, plan_compaction(builder, limit), "proactive")
    await truncate_results_to_budget(caller, builder.plan_wrap_up)
    await call_model_with_truncation(caller, builder.plan_wrap_up)
    return True
