"""Selection of the next step from the state. The order of the checks is their precedence."""

from agentloop.events import LoopWarning, Noticed
from agentloop.kernel.compaction.overflow import select_size_reduction, select_step_after_overflow
from agentloop.kernel.compaction.planning import plan_compaction
from agentloop.kernel.component_errors import VALIDATOR_BOUNDARY
from agentloop.kernel.loop_detection import LoopDetector
from agentloop.kernel.model_calls.recovery import request_correction, select_recovery_step
from agentloop.kernel.requests.builder import ModelChain, RequestBuilder
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.steps import Compact, Generate, Record, RunTools, Step, Stop
from agentloop.kernel.terminations import (
    COMPLETED,
    build_limit_termination,
)
from agentloop.reply.textual_calls import ARGUMENT_KEYS, find_textual_call
from agentloop.termination import LimitDetail, OutputDetail, Termination, TerminationKind
from agentloop.util.validation import format_validation_error


def select_next_step(
    state: NodeState, config: RunConfig, models: ModelChain, loop_detector: LoopDetector
) -> Step:
    if state.turns.final_reply is not None:
        return _validate_output(state, config, state.turns.final_reply)
    if state.recovery.exceeded_limit is not None:
        return Stop(build_limit_termination(state.recovery.exceeded_limit))
    if state.tool_calls.batch:
        return RunTools()
    if (failed := state.recovery.failed_attempt) is not None:
        step = failed.fault and select_size_reduction(models.current, failed.fault)
        return step or select_recovery_step(state, models, config.tuning, failed)
    return (
        _check_turn_limit(state, config)
        or _check_for_loop(state, loop_detector)
        or _select_turn_or_compaction(state, models.current)
    )


def _validate_output(state: NodeState, config: RunConfig, reply: str) -> Step:
    contract, tool_names = config.spec.output_contract, state.opened.tools if state.opened else ()
    has_arguments_field = _has_property(contract.schema, ARGUMENT_KEYS)
    if name := find_textual_call(reply, tool_names, is_json_expected=has_arguments_field):
        problem = (
            f"it is a call of {name!r} written as text, so nothing ran; make the call through the "
            "tool-calling interface, or give your answer"
        )
        return request_correction(state.turns, config.tuning, problem)
    with VALIDATOR_BOUNDARY:
        try:
            return Stop(COMPLETED, contract.validate_reply(reply))
        except ValueError as error:
            problem = config.redactor.redact_error(format_validation_error(error))
            return request_correction(state.turns, config.tuning, problem)


def _has_property(schema: object, names: frozenset[str]) -> bool:
    """Return whether any object in the JSON `schema` has a property with one of `names`."""
    if isinstance(schema, dict):
        if not names.isdisjoint(schema.get("properties", ())):
            return True
        schema = list(schema.values())
    return isinstance(schema, list) and any(_has_property(member, names) for member in schema)


def _check_turn_limit(state: NodeState, config: RunConfig) -> Step | None:
    limit, turn_count = config.limits.get("turns"), state.turns.count
    if limit is None or limit - turn_count > (1 if config.should_wrap_up(turn_count) else 0):
        return None
    return Stop(build_turn_limit_termination(state, config))


def build_turn_limit_termination(state: NodeState, config: RunConfig) -> Termination:
    used = state.turns.count + state.turns.is_wrapped_up
    detail = LimitDetail("turns", config.limits["turns"], used, state.scope)
    return build_limit_termination(detail, "turns" in config.clamped_keys)


def _check_for_loop(state: NodeState, loop_detector: LoopDetector) -> Step | None:
    detection = loop_detector.detect_loop(state.tool_calls)
    if detection is None:
        return None
    if detection.stops_run:
        return Stop(detection.build_termination())
    if detection.cause in state.conversation.noticed_causes:
        return None
    notice = Noticed(text=detection.notice, causes=(detection.cause,))
    return Record([LoopWarning(detail=detection.detail), notice])


def _select_turn_or_compaction(state: NodeState, builder: RequestBuilder) -> Step:
    model, size, truncation = builder.model, builder.estimate_request(), state.turns.truncation
    if truncation.times and (
        (max_tokens := model.compute_output_limit(size, truncation)) <= truncation.max_tokens
    ):
        problem = f"the reply was truncated at the output limit of {max_tokens:,} tokens"
        message = f"The answer is incomplete: {problem}; raise max_tokens or ask for less."
        return Stop(Termination(TerminationKind.OUTPUT_TRUNCATED, message, OutputDetail(problem)))
    if state.recovery.needs_compaction:
        return select_step_after_overflow(builder)
    max_input_tokens = model.max_input_tokens
    is_oversized = size.likely > max_input_tokens
    if not is_oversized and size.high + model.output_limit_floor <= model.context_window:
        return Generate()
    if not state.conversation.is_compacted and (plan := plan_compaction(builder, max_input_tokens)):
        return Compact(plan, "proactive")
    return Generate(is_oversized)
