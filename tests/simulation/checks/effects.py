"""Invariant 2: no effect is repeated unsafely, or happens without its capability or approval."""

import json
from fnmatch import fnmatchcase

import anyio

from tests.simulation.checks import iter_node_results
from tests.simulation.plan import HOSTS
from tests.simulation.world import Effect, Invariant


def build_signature(tool_name, arguments):
    return tool_name, json.dumps(arguments, sort_keys=True)


def record_approval(world, job, call, remember):
    job.approved_calls.add((call.node_id, call.call_id))
    if remember:
        scope = job.approval_scope or job.run_id
        world.remembered_approvals.add((scope, build_signature(call.tool, call.arguments)))


def record_effect(worker, node, tool, context, arguments):
    """Record the start of a tool execution, check that it is permitted, and return its `Effect`."""
    world, call_id = worker.world, context.call_id
    is_write = not tool.read_only and tool.kind != "delegate"
    effect = Effect(
        worker=worker,
        node=node,
        tool=tool,
        call_id=call_id,
        signature=build_signature(tool.name, arguments),
        idempotency_key=context.idempotency_key,
        is_write=is_write,
        request_index=node.request_index,
        started_at=anyio.current_time(),
    )
    worker.effects.append(effect)
    world.add_trace(worker.name, node.run_id, "effect", call_id, tool.name)
    previous_effects = node.effects.setdefault(call_id, [])
    errors = (
        _find_repetition_error(worker, node, effect, previous_effects, call_id),
        _find_capability_error(worker, node, tool)
        or _find_expiration_error(worker, node)
        or _find_host_error(worker, node, context),
        _find_approval_error(worker, node, tool, effect, call_id),
    )
    for error in filter(None, errors):
        message = f"{tool.name} ran {error} ({node.run_id} {call_id})."
        world.add_violation(Invariant.EFFECTS, message)
    previous_effects.append(effect)
    return effect


def _find_repetition_error(worker, node, effect, previous_effects, call_id):
    is_synced = worker.stored_intents.pop((node, call_id), None)
    if previous_effects:
        worker.world.coverage.add("effect: executed again")
        if not effect.tool.repeatable:
            return "twice"
        first_effect = previous_effects[0]
        has_same_key = effect.idempotency_key == first_effect.idempotency_key
        if not has_same_key or effect.signature != first_effect.signature:
            return "again with a different idempotency key or different arguments"
    owner = worker.job, effect.signature
    if worker.world.idempotency_key_owners.setdefault(effect.idempotency_key, owner) != owner:
        return "with the idempotency key of a different call"
    if is_synced is None or (effect.is_write and not is_synced):
        return "before its intent was durably stored"
    return None


def _get_capabilities(worker, node):
    return [
        *worker.inherited_capabilities,
        *(capability for owner in node.self_and_ancestors for capability in owner.capabilities),
    ]


def _find_capability_error(worker, node, tool):
    for capability in _get_capabilities(worker, node):
        globs = capability.tools
        if globs is not None and not any(fnmatchcase(tool.name, glob) for glob in globs):
            return "outside the permitted tools"
        if capability.read_only and not tool.read_only and tool.kind != "delegate":
            return "under a read-only capability"
        if capability.hosts is not None and not tool.confined and tool.name not in (globs or ()):
            return "under a host allowlist that it cannot enforce"
    return None


def _find_expiration_error(worker, node):
    now = anyio.current_time() - 0.001
    is_expired = any(
        capability.expires is not None and capability.expires < now
        for capability in _get_capabilities(worker, node)
    )
    return "after its capability expired" if is_expired else None


def _find_host_error(worker, node, context):
    allowlists = [c.hosts for c in _get_capabilities(worker, node) if c.hosts is not None]
    for host in HOSTS if allowlists else ():
        worker.world.coverage.add("effect: under a host allowlist")
        if context.capability.allows_host(host) and not all(host in hosts for hosts in allowlists):
            return "with a capability that allows a forbidden host"
    return None


def _find_approval_error(worker, node, tool, effect, call_id):
    job, call_key = worker.job, (node.run_id, call_id)
    denied_calls = {(d.call.node_id, d.call.call_id) for d in worker.decisions if not d.approved}
    has_stored_denial = call_key in job.denied_calls and not is_stale(worker)
    if tool.policy_rule == "deny" or call_key in denied_calls or has_stored_denial:
        return "although it was denied"
    scope = job.approval_scope or job.run_id
    is_remembered = (scope, effect.signature) in worker.world.remembered_approvals
    needs_approval = tool.approval or tool.policy_rule != "allow"
    if needs_approval and not (call_key in job.approved_calls or is_remembered):
        return "without its approval"
    return None


def is_stale(worker):
    """Return whether a later worker has acquired the run, which `worker` has not yet detected."""
    return len(worker.inherited_capabilities) < len(worker.job.input_capabilities)


def check_offered_tools(worker, node, request):
    offered_names = {schema.name for schema in request.preamble.tools}
    for tool in node.agent.tools:
        if error := _find_capability_error(worker, node, tool):
            worker.world.coverage.add("effect: a tool was hidden")
            if tool.name in offered_names:
                worker.world.add_violation(Invariant.EFFECTS, f"{tool.name} was offered {error}.")


def check_receipts(world, job, root_result):
    """Check receipts against effects: a wrong status makes the model repeat or assume an effect."""
    for node, result in iter_node_results(job, root_result):
        for receipt in result.receipts:
            effects = node.effects.get(receipt.call_id, ())
            if not _is_receipt_accurate(receipt, effects):
                outcomes = [effect.outcome for effect in effects]
                world.add_violation(
                    Invariant.EFFECTS,
                    f"A receipt has status {receipt.status}, but the call's outcomes were "
                    f"{outcomes} ({node.run_id} {receipt.call_id}).",
                )


def _is_receipt_accurate(receipt, effects):
    outcomes = {effect.outcome for effect in effects}
    if receipt.status == "ok":
        return "ok" in outcomes or receipt.tool == "read_result"
    if not any(effect.is_write for effect in effects) or receipt.status == "unknown":
        return True
    if receipt.status == "pending":
        return effects[0].tool.repeatable
    return receipt.status == "error" and "error" in outcomes
