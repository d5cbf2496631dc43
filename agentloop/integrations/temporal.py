"""Nodes as Temporal activities. Temporal schedules and retries; the store has the journal.

In a file that defines a workflow, import agentloop under
`temporalio.workflow.unsafe.imports_passed_through()`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, Unpack, cast

from pydantic import TypeAdapter

from agentloop.errors import MisuseError
from agentloop.loop import AgentLoop
from agentloop.memory_store import MemoryStore
from agentloop.messages import Media, Message
from agentloop.nodes.input import NodeInput, Workflow, get_content_parts
from agentloop.nodes.result import NodeResult
from agentloop.nodes.spec import NodeSpec
from agentloop.termination import FailureDetail, LimitDetail, Termination, TerminationKind
from agentloop.util.serialization import dump_canonical_json
from agentloop.util.validation import check_items, format_validation_error
from agentloop.values.approval import Decision, PendingCall
from agentloop.values.budget import Budget, SharedBudget
from agentloop.values.capability import Capability
from agentloop.values.usage import Usage

try:
    from temporalio import activity, workflow
    from temporalio.client import WorkflowHandle
    from temporalio.exceptions import ApplicationError

    from agentloop.integrations.temporal_payloads import (
        MAX_PAYLOAD_BYTES,
        SizeProbe,
        build_size_error,
        can_send_text,
        measure_text,
    )
except ImportError as error:
    raise ImportError(
        f"The Temporal integration needs the temporal extra ({error}). "
        'In a checkout of agentloop, run: pip install ".[temporal]"'
    ) from error

__all__ = ["NodeSummary", "Nodes", "decide", "node_activity", "pending_calls"]

ACTIVITY_NAME = "agentloop_run_node"
DECISION_HANDLER_NAME = "agentloop_decide"
"""The name of both a signal and an update. Each takes one `Decision`."""
PENDING_QUERY_NAME = "agentloop_pending"

_SerializedBudget = dict[str, int | float | Decimal | dict[str, int | None] | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSummary[T = str]:
    """A `NodeResult` without messages, receipts, drafts and children, which stay in the store."""

    run_id: str
    termination: Termination
    output: T | None
    text: str
    usage: Usage
    pending: tuple[PendingCall, ...]
    overspent: tuple[LimitDetail, ...]

    def unwrap(self) -> T:
        """Return `output`. If the run did not complete, raise an error that fails the workflow."""
        if self.termination.kind != TerminationKind.COMPLETED:
            raise _build_non_retryable_error(self.termination.kind.value, self.termination.message)
        return cast(T, self.output)


@dataclass(frozen=True, slots=True, kw_only=True)
class _ActivityInput:
    """The serializable form of a `NodeInput`."""

    spec: str
    prompt: list[str | Media]
    context: list[str | Media]
    budget: _SerializedBudget | None
    shared_budgets: dict[str, _SerializedBudget]
    capability: Capability | None
    history: Sequence[Message]
    workflow: Workflow | None
    run_id: str | None
    decisions: Sequence[Decision]
    approval_scope: str | None

    @staticmethod
    def from_input(job: NodeInput[Any]) -> _ActivityInput:
        converted: dict[str, Any] = {
            "spec": job.spec.name,
            "prompt": get_content_parts("prompt", job.prompt),
            "context": get_content_parts("context", job.context),
            "budget": job.budget and job.budget.to_dict(),
            "shared_budgets": {
                shared.name: shared.budget.to_dict() for shared in job.shared_budgets
            },
        }
        return _ActivityInput(**_extract_fields(job, _ActivityInput) | converted)

    def to_input(self, specs: Mapping[str, NodeSpec[Any]], deps: object) -> NodeInput[Any]:
        if self.spec not in specs:
            # Retryable, like an unregistered activity: a newer worker may have the spec.
            raise ApplicationError(
                f"This worker has no spec {self.spec!r}; add it to node_activity.",
                type="NotFoundError",
            )
        converted: dict[str, Any] = {
            "spec": specs[self.spec],
            "budget": None if self.budget is None else _parse_budget(self.budget),
            "shared_budgets": [
                SharedBudget(name, _parse_budget(limits))
                for name, limits in self.shared_budgets.items()
            ],
        }
        return NodeInput(**_extract_fields(self, _ActivityInput) | converted, deps=deps)


_REQUEST_ADAPTER: TypeAdapter[_ActivityInput | SizeProbe] = TypeAdapter(_ActivityInput | SizeProbe)
_SUMMARY_ADAPTER: TypeAdapter[NodeSummary[Any]] = TypeAdapter(NodeSummary[Any])


def node_activity(
    loop: AgentLoop, specs: Sequence[NodeSpec[Any]], *, deps: object = None
) -> Callable[[str], Awaitable[str]]:
    """Return the activity for a `Worker`. It runs `specs` and passes `deps` to their tools."""
    if isinstance(loop.store, MemoryStore):
        raise MisuseError(
            "loop.store must be durable: a retry without the run's journal would repeat side "
            "effects. Use a PostgresStore, or a SqliteStore on a single machine."
        )
    specs = check_items("specs", specs, NodeSpec, "NodeSpec objects")
    specs_by_name = {spec.name: spec for spec in specs}
    if len(specs_by_name) < len(set(specs)):
        raise MisuseError(
            "specs must have unique names, because a workflow selects a spec by name."
        )

    @activity.defn(name=ACTIVITY_NAME)
    async def run_node(request: str) -> str:
        heartbeat_task = asyncio.create_task(_send_heartbeats())
        try:
            if isinstance(parsed := _REQUEST_ADAPTER.validate_json(request), SizeProbe):
                return await parsed.build_reply()
            return await run_job(parsed.to_input(specs_by_name, deps))
        except MisuseError as error:
            raise _build_non_retryable_error("MisuseError", str(error)) from None
        finally:
            heartbeat_task.cancel()

    async def run_job(job: NodeInput[Any]) -> str:
        result = await loop.run_node(job)
        if _is_retryable(result):
            raise ApplicationError(result.termination.message, type=result.termination.kind.value)
        summary: NodeSummary[Any] = NodeSummary(**_extract_fields(result, NodeSummary))
        if job.spec.output is not str:  # serializing and validating the output may not round-trip
            summary = replace(summary, output=result.output_json)
        reply = _encode_payload(_SUMMARY_ADAPTER, summary)
        size = measure_text(activity.payload_converter(), reply)
        if size > MAX_PAYLOAD_BYTES and not await can_send_text(reply):
            raise build_size_error(f"The summary of the stored run {result.run_id!r}", size)
        return reply

    return run_node


async def _send_heartbeats() -> None:
    """Send heartbeats, which report the worker's liveness and deliver cancellation."""
    timeout = activity.info().heartbeat_timeout or timedelta(seconds=30)
    while True:
        activity.heartbeat()
        await asyncio.sleep(timeout.total_seconds() / 10)


def _is_retryable(result: NodeResult[Any]) -> bool:
    detail = result.termination.detail
    is_store_failure = isinstance(detail, FailureDetail) and detail.stage == "store"
    return is_store_failure or result.termination.kind == TerminationKind.SUPERSEDED


class Nodes:
    """Runs nodes from workflow code, and receives their approval decisions.

    Create one in the workflow's `__init__`. `options` are passed to `workflow.execute_activity`.
    """

    def __init__(self, **options: Unpack[workflow.ActivityConfig]) -> None:
        if workflow.get_query_handler(PENDING_QUERY_NAME):
            raise _build_non_retryable_error(
                "MisuseError", "Create only one Nodes per workflow. Pass per-node options to `run`."
            )
        self._options: workflow.ActivityConfig = {
            "start_to_close_timeout": timedelta(days=365),  # Budget(seconds=) is the deadline
            "heartbeat_timeout": timedelta(seconds=30),
            "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            **options,
        }
        self._pending_calls: dict[str, PendingCall] = {}
        self._decisions: dict[str, Decision] = {}
        workflow.set_query_handler(PENDING_QUERY_NAME, self._get_pending_calls)
        workflow.set_signal_handler(DECISION_HANDLER_NAME, self._record_decision)
        workflow.set_update_handler(
            DECISION_HANDLER_NAME, self._record_decision, validator=self._validate_decision
        )

    async def run[T](
        self, job: NodeInput[T], **options: Unpack[workflow.ActivityConfig]
    ) -> NodeSummary[T]:
        """Run `job` until it terminates. Waiting for a decision occupies no worker."""
        if job.deps is not None:
            raise _build_non_retryable_error(
                "MisuseError", "deps cannot be serialized; pass them to node_activity."
            )
        if job.run_id is None and not job.decisions:
            suffix = workflow.uuid4().hex[:16]  # deterministic across retries and replays
            job = replace(job, run_id=f"{workflow.info().workflow_id}-{job.spec.name}-{suffix}")
        options = {"summary": job.spec.name, **self._options, **options}
        while True:
            request = _encode_payload(_REQUEST_ADAPTER, _ActivityInput.from_input(job))
            if (size := measure_text(workflow.payload_converter(), request)) > MAX_PAYLOAD_BYTES:
                probe = _encode_payload(_REQUEST_ADAPTER, SizeProbe(size))
                if await _execute_activity(probe, options) != SizeProbe.ACCEPTED:
                    raise build_size_error(f"The input of {job.spec.name!r}", size)
            summary = _SUMMARY_ADAPTER.validate_json(await _execute_activity(request, options))
            if summary.termination.kind != TerminationKind.AWAITING_APPROVAL:
                return _parse_summary_output(summary, job.spec)
            job = replace(job, decisions=await self._wait_for_decisions(summary.pending))

    async def _wait_for_decisions(self, pending: Sequence[PendingCall]) -> list[Decision]:
        calls = {_build_call_key(call): call for call in pending}
        self._pending_calls |= calls
        try:
            await workflow.wait_condition(lambda: any(key in self._decisions for key in calls))
        finally:
            for key in calls:
                self._pending_calls.pop(key, None)
        decided_keys = [key for key in calls if key in self._decisions]
        return [replace(self._decisions[key], call=calls[key]) for key in decided_keys]

    def _get_pending_calls(self) -> list[PendingCall]:
        return [call for key, call in self._pending_calls.items() if key not in self._decisions]

    def _record_decision(self, decision: Decision) -> None:
        # A signal may arrive before its call is pending. Only the first decision applies.
        self._decisions.setdefault(_build_call_key(decision.call), decision)

    def _validate_decision(self, decision: Decision) -> None:
        key, tool = _build_call_key(decision.call), decision.call.tool
        if key not in self._pending_calls and key not in self._decisions:
            raise _build_non_retryable_error(
                "MisuseError", f"No call of {tool!r} with these arguments is pending."
            )
        if self._decisions.get(key, decision).approved != decision.approved:
            raise _build_non_retryable_error(
                "MisuseError", f"This call of {tool!r} already has the opposite decision."
            )


async def _execute_activity(request: str, options: workflow.ActivityConfig) -> str:
    return cast(
        str, await workflow.execute_activity(ACTIVITY_NAME, request, result_type=str, **options)
    )


async def pending_calls(handle: WorkflowHandle[Any, Any]) -> list[PendingCall]:
    """Return the tool calls in the workflow `handle` that await a decision."""
    return cast(
        list[PendingCall], await handle.query(PENDING_QUERY_NAME, result_type=list[PendingCall])
    )


async def decide(handle: WorkflowHandle[Any, Any], decision: Decision) -> None:
    """Send `decision` as an idempotent update, which fails if no such call is pending."""
    await handle.execute_update(DECISION_HANDLER_NAME, decision)


def _build_call_key(call: PendingCall) -> str:
    return dump_canonical_json([call.run_id, call.node_id, call.call_id, call.tool, call.arguments])


def _parse_summary_output[T](summary: NodeSummary[Any], spec: NodeSpec[T]) -> NodeSummary[T]:
    if summary.termination.kind != TerminationKind.COMPLETED or spec.output is str:
        return summary
    try:
        return replace(summary, output=spec.output_contract.parse_output(summary.unwrap()))
    except ValueError as error:  # Temporal would retry the workflow task indefinitely
        details = format_validation_error(error)
        message = f"The output of run {summary.run_id!r} does not match spec.output: {details}"
        raise _build_non_retryable_error("MisuseError", message) from None


def _encode_payload(adapter: TypeAdapter[Any], value: object) -> str:
    """Return `value` as JSON text, which every data converter passes through unchanged."""
    return adapter.dump_json(value, by_alias=True, round_trip=True).decode()


def _extract_fields(source: object, dataclass_type: type[Any]) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(dataclass_type)}


def _parse_budget(limits: Mapping[str, Any]) -> Budget:
    return Budget(**limits)


def _build_non_retryable_error(kind: str, message: str) -> ApplicationError:
    return ApplicationError(message, type=kind, non_retryable=True)
