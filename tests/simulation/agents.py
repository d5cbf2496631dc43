"""Builds real specs, tools and a policy from a plan. They report their calls to the checker."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import anyio

from agentloop import (
    DEFAULT_DETECTORS,
    Budget,
    Capability,
    DefaultContext,
    ModelSettings,
    NodeSpec,
    RetryStorm,
    Tool,
)
from agentloop.tools import delegate
from agentloop.values.capability import UNLIMITED
from tests.simulation.checks import budget, effects, service, termination
from tests.simulation.plan import PER_TOOL_PREFIX, CapabilityPlan
from tests.simulation.provider import SimulatedProvider
from tests.simulation.replies import REJECTED_WORD, Answer
from tests.simulation.tools import ONE_PIXEL_IMAGE, UNKNOWN_OUTCOME_MESSAGE, simulate_work
from tests.simulation.world import CURRENT_NODE, CURRENT_WORKER, EPOCH, Node

_DETECTORS = (*(d for d in DEFAULT_DETECTORS if not isinstance(d, RetryStorm)), RetryStorm(times=5))
_PARAMETERS = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}


def build_budget(limits):
    fields = {key: limit for key, limit in limits.items() if not key.startswith(PER_TOOL_PREFIX)}
    per_tool_limits = {
        key.removeprefix(PER_TOOL_PREFIX): limits[key] for key in limits if key not in fields
    }
    if per_tool_limits:
        fields["calls_per_tool"] = per_tool_limits
    return Budget(**fields)


def build_capability(plan):
    if plan == CapabilityPlan():
        return UNLIMITED
    expires = plan.expires and datetime.fromtimestamp(EPOCH + plan.expires, UTC)
    return Capability(read_only=plan.read_only, tools=plan.tools, hosts=plan.hosts, expires=expires)


def build_spec(agent):
    model, *fallbacks = map(SimulatedProvider, agent.models)
    return NodeSpec(
        agent.name,
        instructions="Do the task with the tools.",
        tools=[_build_tool(plan) for plan in agent.tools],
        output=Answer if agent.has_typed_output else str,
        validator=_validate_output if agent.has_validator else None,
        model=model,
        fallbacks=fallbacks,
        summary_model=agent.summary_model and SimulatedProvider(agent.summary_model),
        settings=ModelSettings(max_tokens=agent.max_tokens),
        budget=build_budget(agent.limits),
        capability=build_capability(agent.capability),
        detectors=_DETECTORS,
        max_context=agent.max_context,
        wrap_up=agent.wrap_up,
    )


def _validate_output(output):
    worker = CURRENT_WORKER.get()
    if worker.draw_fault("validator_raises"):
        raise RuntimeError(f"The validator has a bug.{worker.draw_secret_suffix()}")
    if REJECTED_WORD in str(output):
        raise ValueError(f"the answer was not checked{worker.draw_secret_suffix()}")


class FaultyContext(DefaultContext):
    def estimate(self, message, model):
        if CURRENT_WORKER.get().draw_fault("strategy_raises"):
            raise RuntimeError("The strategy has a bug.")
        return super().estimate(message, model)


async def evaluate_policy(call):
    worker, node = CURRENT_WORKER.get(), CURRENT_NODE.get()
    await worker.simulate_latency(worker.world.rng.choice((None, 0.5)))
    if worker.draw_fault("policy_raises"):
        raise RuntimeError(f"The policy has a bug.{worker.draw_secret_suffix()}")
    rule = next((tool.policy_rule for tool in node.agent.tools if tool.name == call.tool), "allow")
    worker.world.coverage.add(f"policy: {rule}")
    if rule != "decide":
        return rule
    if call.approved:
        return "allow"
    return decide_approval(worker.world, worker.job, call, worker.is_fault_free)


def decide_approval(world, job, call, is_fault_free):
    """Return the simulated user's decision on `call`. The same call gets the same decision."""
    key = call.node_id, call.call_id
    if key not in job.decisions:
        job.decisions[key] = is_fault_free or world.rng.draw_bool(0.75), world.rng.draw_bool(0.6)
    approved, remember = job.decisions[key]
    if not approved:
        return call.deny("Not that one.")
    effects.record_approval(world, job, call, remember)
    return call.approve(remember=remember)


def _build_tool(plan):
    if plan.kind == "delegate":
        options = {"parallel": plan.parallel, "approval": plan.approval, "stream_text": True}
        tool = delegate(build_spec(plan.child), **options)
        return replace(tool, function=_instrument_tool(plan, partial(_run_delegate, tool.function)))
    body = partial(_spawn_children, build_spec(plan.child)) if plan.child else simulate_work
    return Tool(
        plan.name,
        "Does a task.",
        _PARAMETERS,
        _instrument_tool(plan, body),
        parse=_parse_arguments,
        context_parameter="context",
        read_only=plan.read_only,
        idempotent=plan.idempotent,
        parallel=plan.parallel,
        approval=plan.approval,
        confined=plan.confined,
        timeout=plan.timeout,
        interruptible=plan.interruptible,
    )


def _parse_arguments(text):
    arguments = json.loads(text)
    if "task" not in arguments:
        raise ValueError("the task is missing")
    return arguments


def _instrument_tool(plan, body):
    async def run_tool(context, **arguments):
        worker, node = CURRENT_WORKER.get(), CURRENT_NODE.get()
        termination.check_not_stopped(worker, "tool call")
        worker.advance_tick()
        if not worker.alive:
            await anyio.sleep_forever()
        effect = effects.record_effect(worker, node, plan, context, arguments)
        is_first_execution = len(node.effects[context.call_id]) == 1
        budget.charge_call(worker, node, plan.name, is_first_execution)
        worker.active_operation_count += 1
        try:
            value = await body(plan, context, arguments["task"], effect)
            effect.outcome = "ok"
            return value
        except Exception as error:
            is_lost = effect.service_fault == "response_lost"
            is_unknown = is_lost or UNKNOWN_OUTCOME_MESSAGE in repr(error)
            effect.outcome = "unknown" if is_unknown else "error"
            raise
        finally:
            await _clean_up_call(worker, node, plan, effect)

    return run_tool


async def _clean_up_call(worker, node, plan, effect):
    effect.ended_at = anyio.current_time()
    try:
        if plan.kind == "plain":
            service.record_outcome(effect)
            budget.check_deadlines(worker, node)
            if effect.outcome == "interrupted" and worker.draw_fault("slow_cleanup"):
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.5)
    finally:
        worker.active_operation_count -= 1


async def _run_delegate(function, plan, context, task, effect):
    _enter_child(CURRENT_NODE.get(), plan, context, task)
    return await function(task=task, context=context)


async def _spawn_children(spec, plan, context, task, effect):
    parent, termination_kinds = CURRENT_NODE.get(), []
    child_indexes = iter(range(plan.child_count))

    async def run_child():
        prompt = f"{task}, part {next(child_indexes)}"
        _enter_child(parent, plan, context, prompt)
        result = await context.run_child(
            spec,
            prompt,
            context=["Some background.", ONE_PIXEL_IMAGE] if len(task) % 4 == 0 else (),
            budget=build_budget(plan.child_limits),
            capability=build_capability(plan.child_capability),
        )
        termination_kinds.append(result.termination.kind)
        if plan.races_children:
            race_scope.cancel()

    with anyio.CancelScope() as race_scope:
        if plan.concurrent_children:
            async with anyio.create_task_group() as task_group:
                for _ in range(plan.child_count):
                    task_group.start_soon(run_child)
        else:
            for _ in range(plan.child_count):
                await run_child()
    if plan.works_after_children:
        return await simulate_work(plan, context, task, effect)
    return sorted(termination_kinds)


def _enter_child(parent, plan, context, prompt):
    """Set `CURRENT_NODE` to the child, for the provider and the tools that run in this task."""
    child = Node("", plan.child_limits, agent=plan.child, prompt=prompt, parent=parent)
    child.capabilities = [
        plan.child.capability,
        plan.child_capability,
        CapabilityPlan(read_only=plan.read_only),
    ]
    CURRENT_NODE.set(parent.children.setdefault((context.call_id, prompt), child))
