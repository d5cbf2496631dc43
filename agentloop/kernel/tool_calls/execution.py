"""Execution of a call, from its recorded intent to its result. Only this module runs tools."""

import sys
from collections.abc import AsyncIterable, Awaitable, Callable
from concurrent.futures import Future
from inspect import isawaitable
from math import inf

import anyio

from agentloop.events import CallFinished
from agentloop.kernel.component_errors import RunAbort, flatten_exception_group
from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.runtime.controller import RunController
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.tool_calls import threads
from agentloop.kernel.tool_calls.authorization import check_capability
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall, CallRejectedError
from agentloop.kernel.tool_calls.child_runs import ChildPaused
from agentloop.kernel.tool_calls.context import CallContext
from agentloop.kernel.tool_calls.context_variables import await_in_copied_context
from agentloop.kernel.tool_calls.large_results import truncate_large_result
from agentloop.kernel.tool_calls.return_values import check_item_count
from agentloop.messages import ToolResult
from agentloop.util.cancellation import is_unrequested_cancellation
from agentloop.util.serialization import compute_digest


async def execute_call(run: NodeRun, call: AuthorizedCall, is_first_start: bool) -> None:
    """A call that is cancelled or paused stays unfinished, exactly as after a crash."""
    if await _confirm_start(run, call, is_first_start):
        await _execute_and_record(run, call)


async def _confirm_start(run: NodeRun, call: AuthorizedCall, is_first_start: bool) -> bool:
    """Store the intent. If the call must not start after all, record its result."""
    journal = run.journal
    try:
        await journal.commit_entries()
        await run.controller.raise_if_interrupted()
        check_capability(journal, run.config.capability, call.tool)  # it may have expired by now
    except CallRejectedError as rejection:
        journal.record_entries(rejection.build_entry(call.record, is_first_start))
        return False
    except BaseException:
        if is_first_start:
            journal.record_entries(CallFinished(result=call.record.build_skipped_result()))
        raise
    return True


async def _execute_and_record(run: NodeRun, call: AuthorizedCall) -> None:
    journal = run.journal
    started_at = journal.tree.get_monotonic_time()
    scope = anyio.CancelScope(deadline=started_at + (call.tool.timeout or inf))
    context = CallContext(run, call, scope)
    run.controller.track_artifacts(context.call_id, context.artifacts)
    try:
        result, trace = await _invoke_in_scope(journal, run.controller, context, scope)
    except ChildPaused:
        return
    finally:
        await context.children.cancel_children()
    if context.children.is_paused:
        return
    content = "".join([result.status, result.text, *(media.data for media in result.media)])
    finished = CallFinished(
        result=result,
        permission=call.permission,
        duration=journal.tree.get_monotonic_time() - started_at,
        digest=compute_digest(content),
        traceback=trace,
        artifacts=run.controller.pop_artifacts(context.call_id),
        evidence=None if context.evidence is None else tuple(context.evidence),
    )
    try:
        finished = truncate_large_result(journal, run.models.current, finished)
    finally:  # the effect has happened, so record the result even if the context strategy fails
        journal.record_entries(finished)


async def _invoke_in_scope(
    journal: NodeJournal, controller: RunController, context: CallContext, scope: anyio.CancelScope
) -> tuple[ToolResult, str | None]:
    """Return the result and the traceback, if any."""
    outer_error = sys.exception()
    if is_shielded := context.call.tool.needs_stop_grace:
        controller.shield_write(scope)
    try:
        with scope:
            return await await_in_copied_context(_invoke_tool(journal, context)), None
    except BaseException as error:
        _raise_fatal_error(error)
        return context.converter.convert_exception(error, outer_error)
    finally:
        if is_shielded:
            controller.release_write(scope)
    if is_shielded:  # the grace period or the run's deadline may have ended it, not its timeout
        await controller.raise_if_interrupted()
    return context.converter.build_timeout_result(), None


def _raise_fatal_error(error: BaseException) -> None:
    """Raise, without its exception group, the most severe error that ends or pauses the run."""
    fatal_errors = [
        e
        for e in flatten_exception_group(error)
        if not (isinstance(e, Exception | SystemExit) or is_unrequested_cancellation(e))
    ]
    if fatal_errors:
        raise min(
            fatal_errors, key=lambda e: (not isinstance(e, RunAbort), isinstance(e, ChildPaused))
        )


async def _invoke_tool(journal: NodeJournal, context: CallContext) -> ToolResult:
    call, convert_return_value = context.call, context.converter.convert_return_value
    tool, arguments = call.tool, call.arguments
    if tool.context_parameter is not None:
        arguments = {**arguments, tool.context_parameter: context}
    journal.tree.events.enter_tool_context(journal.state.id, context.call_id)

    def run_in_thread(function: Callable[[], object]) -> Awaitable[object]:
        return threads.run_in_thread(function, journal.tree_nonce, is_write=not call.read_only)

    def invoke_in_thread() -> ToolResult | Awaitable[object] | AsyncIterable[object]:
        value = tool.function(**arguments)  # it may be lazy, so it is converted in this thread too
        if isawaitable(value) or isinstance(value, AsyncIterable):
            return value
        return convert_return_value(value.result() if isinstance(value, Future) else value)

    if tool.is_async:
        value = await tool.function(**arguments)
    elif isinstance(value := await run_in_thread(invoke_in_thread), ToolResult):
        return value
    while not isinstance(value, str | dict | list):
        if isawaitable(value):
            value = await value
        elif isinstance(value, Future):
            value = await run_in_thread(value.result)
        elif isinstance(value, AsyncIterable):
            value = await _collect_items(value)
        else:
            break
    return convert_return_value(value)


async def _collect_items(iterable: AsyncIterable[object]) -> list[object]:
    items: list[object] = []
    async for item in iterable:
        items.append(item)
        check_item_count(items)
    return items
