"""Construction of the `NodeResult` from a node's state."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from agentloop.errors import MisuseError
from agentloop.kernel.state.call_record import CallPhase, CallRecord
from agentloop.kernel.state.node import NodeState
from agentloop.messages import Message, ToolResult
from agentloop.nodes.result import NodeResult
from agentloop.nodes.spec import NodeSpec
from agentloop.termination import LimitDetail, Termination, TerminationKind
from agentloop.util.serialization import parse_json
from agentloop.util.validation import format_validation_error
from agentloop.values.approval import PendingCall
from agentloop.values.receipt import Receipt
from agentloop.values.usage import Usage

_UNFINISHED = Termination(
    TerminationKind.CANCELLED, "The run has not ended: it is still running, or its worker crashed."
)


def build_node_result(
    state: NodeState, spec: NodeSpec[Any] | None, validated_outputs: Mapping[str, Any]
) -> NodeResult[Any]:
    """Without `spec`, a typed output is plain JSON data."""
    termination = state.stopped.termination if state.stopped else _UNFINISHED
    is_paused = termination.kind == TerminationKind.AWAITING_APPROVAL
    batch_results = {
        call: call.result or call.build_placeholder_result(is_paused)
        for call in state.tool_calls.batch
    }
    messages = list(state.conversation.messages)
    if batch_results:
        messages.append(Message("tool", tuple(batch_results.values())))
    messages += map(Message.user, state.conversation.pending_steering)
    calls, is_typed = state.tool_calls.calls.values(), state.started.output_schema is not None
    child_specs = {child.name: child for child in spec.iter_child_specs()} if spec else {}
    overspent = sorted(_iter_overspent_limits(state), key=lambda detail: detail.used)
    return NodeResult(
        run_id=state.id,
        name=state.started.name,
        termination=termination,
        output=_load_output(state, spec, validated_outputs),
        output_json=state.stopped.output if state.stopped and is_typed else None,
        text=state.turns.text,
        usage=compute_total_usage(state),
        receipts=tuple([_build_receipt(c, c.result or batch_results[c]) for c in calls]),
        artifacts=tuple([a for call in calls for a in call.artifacts]),
        pending=tuple(iter_pending_calls(state)) if is_paused else (),
        overspent=tuple({(d.scope, d.key): d for d in overspent}.values()),  # the largest of each
        clamped=state.opened.clamped if state.opened else (),
        messages=tuple(messages),
        revision=state.revision,
        children=tuple(
            build_node_result(child, child_specs.get(child.started.name), validated_outputs)
            for call in calls
            if call.child_ids
            for child in state.get_children(call)
        ),
    )


def compute_total_usage(state: NodeState) -> Usage:
    """Sum the node and its descendants, counting an attempt in flight at its reservation."""
    usage = state.spend.usage
    if state.spend.in_flight is not None:
        usage += state.spend.in_flight.hold
    return sum(map(compute_total_usage, state.children.values()), usage)


def iter_pending_calls(state: NodeState) -> Iterator[PendingCall]:
    for call in state.tool_calls.batch:
        if call.phase is CallPhase.AWAITING_DECISION and call.approval_request:
            yield deepcopy(call.approval_request)
        elif call.phase is CallPhase.STARTED:
            for child in state.get_children(call):
                yield from iter_pending_calls(child)


def _load_output(
    state: NodeState, spec: NodeSpec[Any] | None, validated_outputs: Mapping[str, Any]
) -> Any:
    text = state.stopped.output if state.stopped else None
    if text is None or (schema := state.started.output_schema) is None:
        return text
    if state.id in validated_outputs:
        return validated_outputs[state.id]
    if spec is not None and spec.output_contract.schema == schema:
        try:
            return spec.output_contract.parse_output(text)
        except ValueError as error:
            if not state.ancestors:  # a parent has already consumed its child's output
                raise MisuseError(
                    f"The stored output of run {state.id!r} no longer validates "
                    f"({format_validation_error(error)}); fold(entries) reads it as plain data."
                ) from None
    return parse_json(text)


def _build_receipt(call: CallRecord, result: ToolResult) -> Receipt:
    finished, last_entry = call.finished, call.finished or call.started
    return Receipt(
        result.call_id,
        result.tool,
        call.arguments,
        result.status,
        result.text,
        permission=last_entry.permission if last_entry else None,
        duration=finished.duration if finished else 0.0,
        truncated=result.full_length is not None,
        traceback=finished.traceback if finished else None,
    )


def _iter_overspent_limits(state: NodeState) -> Iterator[LimitDetail]:
    yield from state.spend.overspent
    for child in state.children.values():
        yield from _iter_overspent_limits(child)
