"""Approvals: evaluate the policy, request a decision, and validate and record decisions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable
from typing import Any

from agentloop.errors import MisuseError
from agentloop.events import ApprovalAnswered, ApprovalRequested
from agentloop.kernel.component_errors import POLICY_BOUNDARY, STORE_BOUNDARY
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.tree import TreeState
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall, CallRejectedError
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import (
    compute_digest,
    dump_canonical_json,
    dump_json,
    parse_arguments,
    parse_json,
)
from agentloop.values.approval import Decision, PendingCall, Policy, Verdict
from agentloop.values.receipt import Permission


@dataclass(slots=True, eq=False, repr=False)
class Approvals:
    journal: NodeJournal
    policy: Policy | None
    approval_scope: str | None
    can_pause: bool

    async def get_permission(self, call: AuthorizedCall) -> Permission | None:
        """Return `None` if the call must wait for a decision. Raise if it is denied."""
        if (decision := call.record.decision) and not decision.approved:
            raise CallRejectedError.from_denial(decision.reason)
        reason = _get_approval_reason(call)
        if reason is None and self.policy is None:
            return "allowed"
        await self.journal.commit_entries()
        existing_approval = await self._find_existing_approval(call)
        pending_call = self._build_pending_call(call, reason, existing_approval is not None)
        match await _evaluate_policy(self.policy, pending_call) if self.policy else "allow":
            case Decision() as decision:
                self.record_decision(self.journal.state, decision)
                if not decision.approved:
                    raise CallRejectedError.from_denial(decision.reason)
                return "approved"
            case "deny":
                raise CallRejectedError.from_denial("the policy forbids it")
            case "allow" if reason is None:
                return "allowed"
        if existing_approval is None:
            reason = reason or "The policy asks for approval."
            self._request_approval(call.record, replace(pending_call, reason=reason))
        return existing_approval

    def record_decision(self, node: NodeState, decision: Decision) -> None:
        """`node` is this node or a descendant."""
        if decision.approved and decision.remember:
            key = self._get_flag_key(node.tool_calls.calls[decision.call.call_id])
            self.journal.defer_write(partial(self.journal.store.remember, key))
        entry = ApprovalAnswered(decision=replace(decision, reason=sanitize_text(decision.reason)))
        self.journal.tree.record_entry(node.id, node.started.path, entry)

    async def _find_existing_approval(self, call: AuthorizedCall) -> Permission | None:
        if call.record.decision:
            return "approved"
        if call.may_repeat_effect:
            return None
        with STORE_BOUNDARY:
            is_remembered = await self.journal.store.remembers(self._get_flag_key(call.record))
        return "remembered" if is_remembered else None

    def _build_pending_call(
        self, call: AuthorizedCall, reason: str | None, is_approved: bool
    ) -> PendingCall:
        return PendingCall(
            run_id=self.journal.tree.root_id,
            node_id=self.journal.state.id,
            path=self.journal.state.started.path,
            call_id=call.record.request.id,
            tool=call.tool.name,
            arguments=_get_converted_arguments(call),
            read_only=call.read_only,
            reason=None if is_approved else reason,
            approved=is_approved,
        )

    def _request_approval(self, call: CallRecord, pending_call: PendingCall) -> None:
        if not self.can_pause:
            reason = "it needs an approval, and this agent cannot wait for one"
            raise CallRejectedError.from_denial(reason)
        if call.approval_request is None:
            self.journal.record_entries(ApprovalRequested(call=pending_call))

    def _get_flag_key(self, call: CallRecord) -> str:
        """Return the key under which the store remembers an approval of `call`."""
        scope = self.approval_scope or ["run", self.journal.tree_nonce]
        return f"approved:{compute_digest(dump_canonical_json([scope, call.identity]))}"


def _get_approval_reason(call: AuthorizedCall) -> str | None:
    """Return why the call needs an approval regardless of the policy's current verdict."""
    if call.may_repeat_effect:
        return "An earlier call with the same arguments may already have taken effect."
    if call.tool.approval:
        return "The tool needs approval."
    return call.record.approval_request.reason if call.record.approval_request else None


def _get_converted_arguments(call: AuthorizedCall) -> dict[str, Any]:
    """Return the arguments after validation: `False` where the model wrote `"false"`."""
    arguments = parse_arguments(call.record.request.arguments)
    for key in arguments.keys() & call.arguments.keys():
        with suppress(ValueError):
            arguments[key] = parse_json(dump_json(call.arguments[key]))
    # The parser omits a `null` that stands for an absent value.
    return {k: v for k, v in arguments.items() if v is not None or k in call.arguments}


async def _evaluate_policy(policy: Policy, pending_call: PendingCall) -> Verdict:
    with POLICY_BOUNDARY:
        returned = policy(replace(pending_call, arguments=deepcopy(pending_call.arguments)))
        verdict = await returned if isawaitable(returned) else returned
        if isinstance(verdict, Decision):
            if verdict.call != pending_call:
                raise ValueError("it returned a Decision for another call, or for other arguments")
        elif verdict not in ("allow", "deny", "ask"):
            raise ValueError(f'it returned {verdict!r}, not "allow", "deny", "ask" or a decision')
    return verdict


def iter_new_decisions(
    tree: TreeState, decisions: Sequence[Decision]
) -> Iterator[tuple[NodeState, Decision]]:
    """Yield the decisions that change a call. A denial is final, and overrides an approval."""
    for decision in decisions:
        target = decision.call
        node = tree.nodes.get(target.node_id)
        if node is None:
            raise MisuseError(
                f"The store holds no run {target.node_id!r}; use the store that it was paused in."
            )
        call = node.tool_calls.calls.get(target.call_id)
        request = call.approval_request if call else None
        is_requested = request and (request.tool, request.arguments) == (
            target.tool,
            target.arguments,
        )
        if not (call and is_requested):
            raise MisuseError(
                f"Run {target.node_id!r} never asked about {target.tool!r} with these arguments; "
                "take each decision from result.pending."
            )
        is_new = call.decision is None or (call.decision.approved and not decision.approved)
        if is_new and not call.finished:
            yield node, decision
