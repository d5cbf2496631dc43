"""The kernel's implementation of `ToolContext`."""

from copy import deepcopy
from typing import Any

import anyio

from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall
from agentloop.kernel.tool_calls.child_runs import ChildRuns
from agentloop.kernel.tool_calls.results import ResultConverter
from agentloop.nodes.input import Content, NodeInput, Workflow
from agentloop.nodes.result import NodeResult
from agentloop.nodes.spec import NodeSpec
from agentloop.nodes.tool_context import ToolContext
from agentloop.util.sanitization import sanitize_text
from agentloop.values.budget import Budget
from agentloop.values.capability import UNLIMITED, Capability
from agentloop.values.receipt import Artifact

_READ_ONLY = Capability(read_only=True)


class CallContext(ToolContext[Any]):
    def __init__(self, run: NodeRun, call: AuthorizedCall, scope: anyio.CancelScope) -> None:
        self._run, self.call = run, call
        self.converter = ResultConverter(call, run.journal.tree.redactor)
        self.children = ChildRuns(run, call, scope)
        self.artifacts: list[Artifact] = []
        self.evidence: list[str] | None = None

    @property
    def deps(self) -> Any:
        return self._run.input.deps

    @property
    def workflow(self) -> Workflow | None:
        return deepcopy(self._run.input.workflow)

    @property
    def run_id(self) -> str:
        return self._run.state.id

    @property
    def call_id(self) -> str:
        return self.call.record.request.id

    @property
    def idempotency_key(self) -> str:
        return self.call.idempotency_key

    @property
    def capability(self) -> Capability:
        return self._run.config.capability

    def emit(self, name: str, content: object) -> None:
        self.artifacts.append(self.converter.convert_artifact(name, content))

    def report_evidence(self, *ids: str) -> None:
        self.evidence = self.evidence or []
        self.evidence += (self.converter.redact_output(sanitize_text(str(id))) for id in ids)

    async def run_child[T](
        self,
        spec: NodeSpec[T],
        prompt: Content,
        *,
        context: Content = (),
        budget: Budget | None = None,
        capability: Capability | None = None,
        stream_text: bool = False,
    ) -> NodeResult[T]:
        parent_input = self._run.input
        child_capability = self.capability & (capability or UNLIMITED)
        if self.call.tool.read_only:  # such a call runs concurrently, and again after a crash
            child_capability &= _READ_ONLY
        input = NodeInput(
            spec,
            prompt,
            context=context,
            budget=budget,
            capability=child_capability,
            shared_budgets=parent_input.shared_budgets,
            workflow=parent_input.workflow,
            deps=parent_input.deps,
            approval_scope=parent_input.approval_scope,
        )
        return await self.children.run_child(input, stream_text)
