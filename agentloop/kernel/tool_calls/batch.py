"""The `RunTools` step: execute a reply's calls, reads concurrently and writes one at a time."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from agentloop.events import CallStarted
from agentloop.kernel.budget.accounts import InsufficientBudget
from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.result import iter_pending_calls
from agentloop.kernel.tool_calls import threads
from agentloop.kernel.tool_calls.approvals import Approvals
from agentloop.kernel.tool_calls.authorization import authorize_call
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall, CallRejectedError
from agentloop.kernel.tool_calls.execution import execute_call
from agentloop.kernel.tool_calls.large_results import build_read_result_tool
from agentloop.kernel.turns.wrap_up import stop_for_budget
from agentloop.nodes.spec import READ_RESULT, Tool
from agentloop.termination import Termination, TerminationKind
from agentloop.util.serialization import parse_arguments

type Execution = Callable[[], Awaitable[None]]
type ConcurrentGroup = list[tuple[CallRecord, Tool | None]]

_ABANDONED_THREAD = "an earlier call that timed out may still be writing; try again later"
_DEFAULT_THREAD_TIMEOUT = 120.0  # seconds, for a tool that has no timeout


async def run_tool_batch(run: NodeRun) -> None:
    policy, capability = run.dependencies.policy, run.config.capability
    approvals = Approvals(run.journal, policy, run.input.approval_scope, run.can_pause)
    is_blocked = False  # by an earlier call that awaits a decision
    for group in _group_calls(run):
        # Blocked calls are authorized too, so that one pause requests all their approvals.
        calls = [
            call
            for record, tool in group
            if (call := await authorize_call(approvals, capability, record, tool, is_blocked))
        ]
        if calls and not is_blocked and (insufficient := await _run_group(run, calls)):
            await stop_for_budget(run, insufficient)
            return
        is_blocked |= not all(record.finished for record, _ in group)
    if run.state.tool_calls.batch:
        tool_names = ", ".join(sorted({call.tool for call in iter_pending_calls(run.state)}))
        message = f"The run waits for a decision on {tool_names}."
        run.controller.terminate_run(Termination(TerminationKind.AWAITING_APPROVAL, message))


def _group_calls(run: NodeRun) -> list[ConcurrentGroup]:
    """Split the unfinished calls into consecutive groups that may run concurrently."""
    tools, capability = run.config.spec.tools_by_name, run.config.capability
    groups: list[ConcurrentGroup] = []
    is_group_parallel = False
    for record in [record for record in run.state.tool_calls.batch if not record.finished]:
        tool = tools.get(record.request.name)
        if record.request.name == READ_RESULT and tools:
            tool = build_read_result_tool(run.journal, run.models.current, tools)
        is_parallel_safe = tool is None or tool.parallel or tool.is_read_only_under(capability)
        if not (is_parallel_safe and is_group_parallel):
            groups.append([])
        groups[-1].append((record, tool))
        is_group_parallel = is_parallel_safe
    return groups


async def _run_group(run: NodeRun, calls: list[AuthorizedCall]) -> InsufficientBudget | None:
    """Start `calls` in order, and wait for all that started."""
    ledger_node = run.budget.node
    ledger_node.expect_children(sum(call.tool.child is not None for call in calls))
    if len(calls) == 1:  # creating a task costs more than most calls
        if isinstance(execute := await _start_call(run, calls[0]), InsufficientBudget):
            return execute
        await execute()
        return None
    slots = anyio.Semaphore(run.config.tuning.parallel_calls, fast_acquire=True)
    start_grace_on_error = run.controller.start_grace_on_error

    async def run_concurrent_call(call: AuthorizedCall, execute: Execution) -> None:
        with start_grace_on_error():
            await execute()
            if call.tool.child is not None:
                ledger_node.expect_children(ledger_node.expected_child_count - 1)
            slots.release()
            if run.state.tool_calls.batch:
                await run.journal.commit_entries()  # without waiting for slower calls

    async with anyio.create_task_group() as task_group:
        with start_grace_on_error():
            for call in calls:
                await slots.acquire()
                if isinstance(execute := await _start_call(run, call), InsufficientBudget):
                    return execute
                task_group.start_soon(run_concurrent_call, call, execute)
    return None


async def _start_call(run: NodeRun, call: AuthorizedCall) -> Execution | InsufficientBudget:
    """Record the call's intent, and return the function that executes it."""
    journal, is_first_start = run.journal, call.record.started is None
    if not call.read_only and threads.has_abandoned_writer(journal.tree_nonce):
        await journal.commit_entries()
        timeout = call.tool.timeout or _DEFAULT_THREAD_TIMEOUT
        if not await threads.wait_for_abandoned_writers(journal.tree_nonce, timeout):
            text = call.record.build_skipped_result(_ABANDONED_THREAD).text
            journal.record_entries(CallRejectedError("skipped", text).build_entry(call.record))
            return checkpoint
    insufficient = await run.budget.reserve_tool_call(_build_call_started(call))
    return insufficient or partial(execute_call, run, call, is_first_start)


def _build_call_started(call: AuthorizedCall) -> CallStarted:
    request = call.record.request
    return CallStarted(
        call_id=request.id,
        tool=call.tool.name,
        arguments=parse_arguments(request.arguments),  # a copy, because sinks receive it
        permission=call.permission,
        read_only=call.read_only,
        repeatable=call.is_repeatable,
        idempotency_key=call.idempotency_key,
        repeats=call.repeated_write_id,
    )
