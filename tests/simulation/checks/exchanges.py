"""Invariants 2 to 5, for each response of a model: what the kernel records and sends next."""

import json

from agentloop import AttemptEnded, LimitLearned, RunStopped, TextDelta
from tests.simulation.checks.effects import build_signature
from tests.simulation.world import DRAFT_WORD, Invariant


def check_request(worker, node, exchange):
    """Compare a request with the server's response to the node's previous turn."""
    worker.exchanges[node] = exchange
    if previous := worker.turn_exchanges.get(node):
        if previous.is_refused:
            message = f"A request followed a refusal ({node.run_id})."
            worker.world.add_violation(Invariant.SUCCESS, message)
        elif exchange.is_turn and previous.fault and (error := _find_error(previous, exchange)):
            worker.world.add_violation(Invariant.HISTORY, f"A request {error} ({node.run_id}).")
    if exchange.is_turn:
        worker.turn_exchanges[node] = exchange


def _find_error(previous, exchange):
    fault = previous.fault
    if exchange.model != previous.model:
        return (
            "went to a fallback after request_adapted" if fault.kind == "request_adapted" else None
        )
    if not fault.is_retryable:
        return "was retried although is_retryable was false"
    if fault.kind == "request_too_large":
        if exchange.request.messages == previous.request.messages:
            return "was unchanged after request_too_large"
        if 0 < _count_result_media(previous.request) <= _count_result_media(exchange.request):
            return "kept all its media after request_too_large"
    return None


def _count_result_media(request):
    return sum(len(result.media) for message in request.messages for result in message.results)


def check_entry(worker, node, entry):
    """Compare a stored entry with the node's latest exchange."""
    world, exchange = worker.world, worker.exchanges.get(node)
    if exchange is None:
        return
    fault_kind = exchange.fault and exchange.fault.kind
    match entry:
        case AttemptEnded(accepted=True) if exchange.calls is not None:
            calls = [_parse_call(call) for call in entry.message.calls]
            if calls != exchange.calls:
                message = f"The model sent the calls {exchange.calls}, but they became {calls}."
                world.add_violation(Invariant.EFFECTS, message)
            if exchange.finish_reason is None:
                message = "A reply was accepted although content followed its finish reason."
                world.add_violation(Invariant.SUCCESS, message)
        case AttemptEnded(fault=fault) if fault and fault.kind == "stall":
            if not exchange.has_stalled:
                world.add_violation(Invariant.TERMINATION, "A healthy stream was ended as a stall.")
        case LimitLearned() if exchange.is_turn and fault_kind == "request_too_large":
            message = f"A limit in bytes was learned as {entry.key}."
            world.add_violation(Invariant.HISTORY, message)
        case RunStopped(termination=termination) if termination.kind == "provider_error":
            if exchange.is_turn and (exchange.is_refused or fault_kind == "request_adapted"):
                message = f"The run terminated with provider_error after {fault_kind or 'refusal'}."
                world.add_violation(Invariant.TERMINATION, message)


def _parse_call(call):
    try:
        return build_signature(call.name, json.loads(call.arguments))
    except ValueError:
        return call.name, call.arguments


def check_delta(worker, delta):
    if isinstance(delta, TextDelta) and DRAFT_WORD in delta.text:
        worker.world.add_violation(Invariant.SUCCESS, "A <think> block was published as text.")
