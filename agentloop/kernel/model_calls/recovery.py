"""The step after a failed turn: adapt the request, request a correction, fall back or stop."""

from agentloop.events import AttemptDiscarded, AttemptEnded, Corrected, LimitLearned, Stripped
from agentloop.kernel.model_calls.retries import TRANSIENT_FAULTS
from agentloop.kernel.requests.builder import ModelChain
from agentloop.kernel.requests.model_limits import MIN_OUTPUT_TOKENS
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.turns import TurnState
from agentloop.kernel.state.window import WindowItem, strip_window
from agentloop.kernel.steps import Record, Step, Stop
from agentloop.kernel.terminations import build_block_termination
from agentloop.provider import Fault
from agentloop.termination import OutputDetail, ProviderDetail, Termination, TerminationKind
from agentloop.values.tuning import Tuning

_FALLBACK_FAULTS = (
    *TRANSIENT_FAULTS,
    "rate_limit",
    "quota",
    "auth",
    "not_found",
    "bad_response",
    "media_rejected",
    "request_adapted",
    "request_too_large",
)


def select_recovery_step(
    state: NodeState, models: ModelChain, tuning: Tuning, failed: AttemptEnded
) -> Step:
    fault, model, attempt = failed.fault, models.current.model, state.turns.last_attempt
    if fault is None:
        message = f"{model.name} declined to answer ({failed.finish})."
        return Stop(Termination(TerminationKind.REFUSED, message))
    assert attempt is not None
    max_tokens, window = attempt.hold.output_tokens, state.conversation.window
    match fault.kind:
        case "bad_tool_call":
            problem = f"a tool call was malformed ({fault.message})"
            return request_correction(state.turns, tuning, problem)
        case "refused":
            return Stop(build_block_termination(model.name, fault))
        case "cap_too_large" if max_tokens > MIN_OUTPUT_TOKENS:
            limit = fault.limit if fault.limit and fault.limit < max_tokens else max_tokens // 2
            return Record([LimitLearned(model=model.name, key="max_output_tokens", tokens=limit)])
        case "media_rejected" | "request_too_large" | "state_rejected" if entry := _plan_stripping(
            window, fault
        ):
            return Record([entry])
        case kind if kind in _FALLBACK_FAULTS and models.has_fallback:
            return Record([AttemptDiscarded(reason=kind, fallback=models.next_index)])
    detail = ProviderDetail(fault.kind, fault.status, fault.message, model.name)
    status = f", status {fault.status}" if fault.status else ""
    message = f"{model.name} failed ({fault.kind}{status}): {fault.message}"
    return Stop(Termination(TerminationKind.PROVIDER_ERROR, message, detail))


def request_correction(turns: TurnState, tuning: Tuning, problem: str) -> Step:
    if turns.correction_count < tuning.corrections:
        return Record([Corrected(problem=problem)])
    message = f"The reply was still unusable after {turns.correction_count} corrections: {problem}."
    return Stop(Termination(TerminationKind.INVALID_OUTPUT, message, OutputDetail(problem)))


def _plan_stripping(window: list[WindowItem], fault: Fault) -> Stripped | None:
    entry = Stripped(what="state" if fault.kind == "state_rejected" else "media")
    return entry if strip_window(window, entry) != window else None
