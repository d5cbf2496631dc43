"""Starting and resuming the child runs (sub-agents) of one tool call."""

from dataclasses import replace

import anyio

from agentloop.events import RunStarted
from agentloop.kernel.node_run import NodeRun, ParentCall
from agentloop.kernel.runtime.input_validation import build_run_started
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall
from agentloop.nodes.input import NodeInput
from agentloop.nodes.result import NodeResult
from agentloop.nodes.tool_context import ToolError
from agentloop.termination import TerminationKind

_CALL_ENDED = "A child can run only while the call that started it lasts."


class ChildPaused(BaseException):
    """A child awaits an approval. It unwinds the tool, which runs again when the run resumes."""


class ChildRuns:
    def __init__(self, run: NodeRun, call: AuthorizedCall, call_scope: anyio.CancelScope) -> None:
        self._run, self._call, self._call_scope = run, call, call_scope
        self.is_paused = False
        """A child awaits an approval, even if the tool caught `ChildPaused`."""
        self._assigned_ids: set[str] = set()
        self._running: dict[anyio.CancelScope, anyio.Event] = {}
        self._is_closed = False

    async def run_child[T](self, input: NodeInput[T], stream_text: bool) -> NodeResult[T]:
        run, call_id = self._run, self._call.record.request.id
        parent = ParentCall(
            run,
            call_id,
            can_pause=run.can_pause and self._call.is_repeatable,
            streams_text=run.model_caller.streams_text and stream_text,
        )
        run_id = self._assign_run_id(build_run_started(input, "", run.state.id, call_id))
        scope = anyio.CancelScope()
        self._running[scope] = anyio.Event()
        self._update_shield()
        try:
            with scope:
                result = await run.tree.run_node(replace(input, run_id=run_id), _origin=parent)
        finally:
            self._running.pop(scope).set()
            self._update_shield()
        if scope.cancelled_caught:
            raise ToolError(_CALL_ENDED)
        if result.termination.kind == TerminationKind.AWAITING_APPROVAL:
            self.is_paused = True
            await self._wait_for_children()  # unwinding the tool now would interrupt them
            raise ChildPaused
        return result

    async def cancel_children(self) -> None:
        """Cancel the children that the tool left running, as after a failed `asyncio.gather`."""
        self._is_closed = True
        for scope in self._running:
            scope.cancel()
        if self._running:
            with anyio.CancelScope(shield=True):
                await self._wait_for_children()

    def _update_shield(self) -> None:
        """A call has no grace period while it runs a child, so that a stop reaches the child."""
        self._call_scope.shield = self._call.tool.needs_stop_grace and not self._running

    async def _wait_for_children(self) -> None:
        while self._running:
            await next(iter(self._running.values())).wait()

    def _assign_run_id(self, requested: RunStarted) -> str:
        """Return the id of an earlier child with the same task, or else a new id."""
        state, record = self._run.state, self._call.record
        earlier = [c for c in state.get_children(record) if c.id not in self._assigned_ids]
        same_name_children = [c for c in earlier if c.started.name == requested.name]
        task = (requested.prompt, requested.context)
        ids = [c.id for c in same_name_children if (c.started.prompt, c.started.context) == task]
        if not ids and any(map(_may_have_written, same_name_children)):
            problem = f"{requested.name} had begun to write for another task than it is given now."
            raise ToolError(problem, unknown=True)
        number = len(earlier) + len(self._assigned_ids) + 1
        new_id = f"{state.id}/{record.number}" + (f".{number}" if number > 1 else "")
        self._register_child(run_id := ids[0] if ids else new_id)
        return run_id

    def _register_child(self, run_id: str) -> None:
        tuning, descendant_ids = self._run.config.tuning, self._run.tree.descendant_ids
        if self._is_closed:
            raise ToolError(_CALL_ENDED)
        if len(self._run.state.ancestors) >= tuning.max_depth:
            raise ToolError(f"Agents may nest only {tuning.max_depth} deep. Do this part yourself.")
        if run_id not in descendant_ids and len(descendant_ids) >= tuning.max_children:
            raise ToolError(f"All {tuning.max_children} agents are used. Do this part yourself.")
        descendant_ids.add(run_id)
        self._assigned_ids.add(run_id)


def _may_have_written(node: NodeState) -> bool:
    return any(call.may_have_written for call in node.tool_calls.calls.values())
