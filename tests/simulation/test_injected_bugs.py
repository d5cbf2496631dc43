"""The checker reports each of these injected bugs under the invariant that it violates."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from math import inf

import pytest

from agentloop import Capability, Tool, Usage
from agentloop.kernel import next_step
from agentloop.kernel.budget import ledger, node_budget
from agentloop.kernel.budget.ledger import BudgetLedger
from agentloop.kernel.budget.node_budget import NodeBudget
from agentloop.kernel.compaction import overflow
from agentloop.kernel.lifecycle import startup
from agentloop.kernel.model_calls import attempts, retries, streaming
from agentloop.kernel.model_calls.retries import RetryPolicy
from agentloop.kernel.model_calls.streaming import ReplyReader
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.runtime.controller import RunController, RunHandle
from agentloop.kernel.runtime.journal import TreeJournal
from agentloop.kernel.state import result as node_result
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.tool_calls import ToolCallState
from agentloop.kernel.state.unresolved_writes import UnresolvedWrites
from agentloop.kernel.tool_calls import authorization, results
from agentloop.kernel.tool_calls.approvals import Approvals
from agentloop.kernel.tool_calls.results import ResultConverter
from agentloop.reply import accumulator
from agentloop.reply.accumulator import Accumulator
from agentloop.reply.think_blocks import ThinkBlockParser
from agentloop.testing import SeededClock
from agentloop.util.redaction import Redactor
from tests.simulation.run import simulate
from tests.simulation.world import Invariant, World

SEEDS = range(1500)  # the search ends at the first seed that detects the bug
BUGS = []


def register_bug(invariant, expected_message, fault=None):
    """`fault` names the secondary fault that exposes the bug. Only seeds with it are searched."""

    def register_injector(inject_bug):
        parameters = inject_bug, invariant, expected_message, fault
        BUGS.append(pytest.param(*parameters, id=inject_bug.__name__))

    return register_injector


def run_before(patch, owner, name, action):
    original = getattr(owner, name)

    def call_with_action(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    patch.setattr(owner, name, call_with_action)


def transform_result(patch, owner, name, transform):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: transform(original(*args), *args))


@register_bug(Invariant.BUDGET, "was billed")
def ignore_ancestor_limits(patch):
    transform_result(patch, BudgetLedger, "build_accounts", lambda accounts, *_: accounts[:1])


@register_bug(Invariant.BUDGET, "could be billed")
def ignore_sibling_reservations(patch):
    def clear_reservations(account, *_):
        return replace(account, reserved={}, headroom={}, concurrent_run_count=1)

    transform_result(patch, ledger, "_apply_headrooms", clear_reservations)


@register_bug(Invariant.BUDGET, "counted")
def skip_charge_for_crashed_attempt(patch):
    def settle_without_charge(state):
        if state.spend.in_flight:
            state.spend.settle_attempt(Usage())

    run_before(patch, NodeState, "interrupt_work", settle_without_charge)


@register_bug(Invariant.BUDGET, "was not reported")
def suppress_overspent_event(patch):
    patch.setattr(node_budget, "iter_exceeded_limits", lambda *_: ())


@register_bug(Invariant.BUDGET, "seconds")
def reset_elapsed_time_on_resume(patch):
    patch.setattr(NodeState, "get_elapsed_seconds", lambda *_: 0.0)


@register_bug(Invariant.BUDGET, "reserved", "describe_fails")
def send_request_without_model_info(patch):
    patch.setattr(attempts, "list_metered_keys", lambda _: set())


@register_bug(Invariant.BUDGET, "describe outlasted", "describe_hangs")
def exclude_startup_from_deadline(patch):
    describe_models = startup._describe_models
    patch.setattr(startup, "_describe_models", lambda *args: describe_models(*args[:-1], inf))


@register_bug(Invariant.EFFECTS, "a write twice: the retry has no approval", "response_lost")
def treat_lost_response_as_error(patch):
    patch.setattr(results, "has_unknown_outcome", lambda *_: False)


@register_bug(Invariant.EFFECTS, "a write twice: the retry has a new", "fails_after_effect")
def discard_key_after_exception(patch):
    def keep_unknown_writes(items, _):
        return [(write_id, write) for write_id, write in items if write.is_unknown]

    transform_result(patch, UnresolvedWrites, "list_writes", keep_unknown_writes)


@register_bug(Invariant.EFFECTS, "as unknown; expected error", "connect_fails")
def treat_connect_error_as_unknown(patch):
    patch.setattr(results, "has_unknown_outcome", lambda *_: True)


@register_bug(Invariant.EFFECTS, "but they became", "restated_call")
def keep_restated_calls(patch):
    patch.setattr(accumulator, "merge_restated_calls", lambda parts: parts)


@register_bug(Invariant.EFFECTS, "twice")
def treat_interrupted_call_as_not_started(patch):
    def clear_intents(state):
        for call in state.tool_calls.batch:
            call.started = None

    run_before(patch, NodeState, "interrupt_work", clear_intents)


@register_bug(Invariant.EFFECTS, "repeated without approval")
def discard_unresolved_writes(patch):
    def clear_writes(journal, *_):
        journal.tree.state.unresolved_writes.by_id.clear()

    run_before(patch, authorization, "_prepare_call", clear_writes)


@register_bug(Invariant.EFFECTS, "used key")
def keep_successful_write_unresolved(patch):
    patch.setattr(UnresolvedWrites, "apply_outcome", lambda writes, call, *_: writes.add_call(call))


@register_bug(Invariant.EFFECTS, " ran ")
def skip_capability_intersection(patch):
    patch.setattr(Capability, "__and__", lambda a, b: a if b == Capability() else b)


@register_bug(Invariant.EFFECTS, "without its approval")
def remember_approval_for_any_arguments(patch):
    patch.setattr(Approvals, "_get_flag_key", lambda approvals, call: call.request.name)


@register_bug(Invariant.SUCCESS, "without a complete, valid reply")
def accept_incomplete_stream(patch):
    get_finish = Accumulator.finish.fget
    patch.setattr(Accumulator, "finish", property(lambda reply: get_finish(reply) or "stop"))


@register_bug(Invariant.SUCCESS, "steering")
def discard_steering(patch):
    patch.setattr(RunController, "_record_steering", lambda c: c.handle.steering_queue.clear())


@register_bug(Invariant.SUCCESS, "published as text", "think_block")
def keep_think_block_as_text(patch):
    patch.setattr(ThinkBlockParser, "parse_chunk", lambda parser, chunk: [chunk])


@register_bug(Invariant.SUCCESS, "without a complete, valid reply", "textual_call")
def accept_textual_call(patch):
    patch.setattr(next_step, "find_textual_call", lambda *_, **__: None)


@register_bug(Invariant.SUCCESS, "without a complete, valid reply", "late_content")
def keep_finish_reason_after_content(patch):
    patch.setattr(Accumulator, "_reopen_reply", lambda *_: None)


@register_bug(Invariant.SUCCESS, "followed a refusal", "refused")
def retry_refusal(patch):
    patch.setattr(retries, "TRANSIENT_FAULTS", (*retries.TRANSIENT_FAULTS, "refused"))


@register_bug(Invariant.HISTORY, "is_retryable", "not_retryable")
def ignore_is_retryable(patch):
    plan_retry = RetryPolicy.plan_retry

    def plan_forced_retry(policy, fault, jitter):
        return plan_retry(policy, replace(fault, is_retryable=True), jitter)

    patch.setattr(RetryPolicy, "plan_retry", plan_forced_retry)


@register_bug(Invariant.HISTORY, "fallback after request_adapted", "request_adapted")
def skip_adapted_request(patch):
    patch.setattr(retries, "_MAX_ADAPTATIONS", 0)


@register_bug(Invariant.HISTORY, "limit in bytes", "request_too_large")
def treat_byte_limit_as_context_overflow(patch):
    def reduce_tokens(builder, fault):
        return overflow.select_size_reduction(builder, replace(fault, kind="context_overflow"))

    patch.setattr(next_step, "select_size_reduction", reduce_tokens)


@register_bug(Invariant.HISTORY, "A result")
def omit_results_of_interrupted_batch(patch):
    def remove_placeholders(result, state, *_):
        return replace(result, messages=tuple(state.conversation.messages))

    transform_result(patch, node_result, "build_node_result", remove_placeholders)


@register_bug(Invariant.HISTORY, "A request")
def send_reasoning_to_any_model(patch):
    patch.setattr(RequestBuilder, "_project_message", lambda builder, message: message)


@register_bug(Invariant.TERMINATION, "reservation")
def skip_settling_reservation(patch):
    defer_write = TreeJournal.defer_write

    def defer_unless_settlement(journal, write):
        if getattr(getattr(write, "func", None), "__name__", "") != "settle":
            defer_write(journal, write)

    patch.setattr(TreeJournal, "defer_write", defer_unless_settlement)


@register_bug(Invariant.TERMINATION, "deadlocked")
def skip_release_notification(patch):
    patch.setattr(BudgetLedger, "notify_release", lambda ledger: None)


@register_bug(Invariant.TERMINATION, "tasks were left")
def leak_task(patch):
    leaked_tasks = []

    def start_task(*_):
        with suppress(RuntimeError):  # trio has no unstructured tasks
            leaked_tasks.append(asyncio.get_running_loop().create_task(asyncio.sleep(1e6)))

    run_before(patch, ReplyReader, "read_reply", start_task)


@register_bug(Invariant.TERMINATION, "twice")
def terminate_child_twice(patch):
    terminate_run = RunController.terminate_run

    def terminate_twice(controller, *args):
        for _ in range(2 if controller._ancestors else 1):
            terminate_run(controller, *args)

    patch.setattr(RunController, "terminate_run", terminate_twice)


@register_bug(Invariant.TERMINATION, "before its grace period ended", "stop_during_write")
def skip_grace_period(patch):
    patch.setattr(Tool, "needs_stop_grace", False)


@register_bug(Invariant.TERMINATION, "after a stop", "stop_during_write")
def ignore_forced_stop(patch):
    request_stop = RunHandle.request_stop
    patch.setattr(RunHandle, "request_stop", lambda handle, force=False: request_stop(handle))


@register_bug(Invariant.TERMINATION, "ended as a stall", "keep_alive")
def ignore_keep_alive(patch):
    patch.setattr(ReplyReader, "_is_reasoning_hidden", lambda reader: False)


@register_bug(Invariant.TERMINATION, "deadlocked", "endless_keep_alive")
def extend_timeout_without_limit(patch):
    patch.setattr(streaming, "_HIDDEN_REASONING_TIMEOUTS", inf)


@register_bug(Invariant.JOURNAL, "was lost", "early_artifact")
def discard_artifacts_of_unfinished_calls(patch):
    patch.setattr(ToolCallState, "add_unfinished_artifacts", lambda *_: None)


@register_bug(Invariant.SECRETS, "reached a request", "secret")
def skip_result_redaction(patch):
    patch.setattr(ResultConverter, "redact_output", lambda converter, text: text)


@register_bug(Invariant.SECRETS, "reached an entry", "secret")
def skip_error_redaction(patch):
    patch.setattr(Redactor, "redact_error", lambda redactor, text: text)


@register_bug(Invariant.JOURNAL, "fold differs")
def change_state_without_entry(patch):
    def add_usage(budget, *_):
        budget.node.state.spend.usage += Usage(reasoning_tokens=1)

    run_before(patch, NodeBudget, "settle_model_call", add_usage)


@register_bug(Invariant.JOURNAL, "different journal")
def use_unseeded_jitter(patch):
    shared_random = random.Random(0)
    patch.setattr(SeededClock, "jitter", lambda clock: shared_random.random())


@pytest.mark.parametrize(("inject_bug", "invariant", "expected_message", "fault"), BUGS)
def test_injected_bug_is_detected(inject_bug, invariant, expected_message, fault):
    def is_detected(seed):
        if fault and fault not in World(seed).plan.fault_rates:
            return False
        violations = simulate(seed, allows_secondary_faults=bool(fault)).violations
        return any(v.invariant == invariant and expected_message in v.message for v in violations)

    with pytest.MonkeyPatch.context() as patch:
        inject_bug(patch)
        seed = next(filter(is_detected, SEEDS), None)
    assert seed is not None
    assert not simulate(seed, allows_secondary_faults=bool(fault)).violations
