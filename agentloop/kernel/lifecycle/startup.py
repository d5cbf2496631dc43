"""The start of a call of `run_node`: load the journal, validate the input and acquire the run."""

from contextlib import nullcontext
from math import inf
from typing import Any

import anyio

from agentloop.events import ModelFacts, RunOpened
from agentloop.kernel.budget import validation
from agentloop.kernel.budget.ledger import BudgetLedger, LedgerNode, list_account_limits
from agentloop.kernel.budget.limits import resolve_limits
from agentloop.kernel.budget.node_budget import NodeBudget
from agentloop.kernel.loop_detection import LoopDetector
from agentloop.kernel.model_calls.attempts import ModelCaller
from agentloop.kernel.node_run import NodeRun, ParentCall, RunNode, TreeRuntime
from agentloop.kernel.requests.builder import ModelChain, RequestBuilder
from agentloop.kernel.requests.model_limits import ModelLimits
from agentloop.kernel.requests.preamble import CompiledPreamble, get_preamble
from agentloop.kernel.runtime.config import LoopDependencies, RunConfig
from agentloop.kernel.runtime.controller import RunController, RunHandle
from agentloop.kernel.runtime.event_dispatch import EventDispatcher
from agentloop.kernel.runtime.input_validation import (
    build_run_started,
    check_resumable,
    get_requested_run_id,
)
from agentloop.kernel.runtime.journal import NodeJournal, TreeJournal
from agentloop.kernel.runtime.model_info import DescribedModel, describe_model, list_providers
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.tool_calls.approvals import Approvals, iter_new_decisions
from agentloop.nodes.input import NodeInput
from agentloop.nodes.spec import NodeSpec
from agentloop.provider import Provider
from agentloop.termination import TerminationKind
from agentloop.util.redaction import Redactor
from agentloop.values.budget import get_usage_spend
from agentloop.values.capability import UNLIMITED


async def start_run(
    run_node: RunNode,
    dependencies: LoopDependencies,
    input: NodeInput[Any],
    origin: RunHandle | ParentCall | None,
) -> NodeRun:
    """All misuse raises here, before an entry is recorded."""
    spec, called_at = input.spec, anyio.current_time()
    parent = origin if isinstance(origin, ParentCall) else None
    handle = origin if isinstance(origin, RunHandle) else RunHandle()
    journal = (
        parent.run.journal.tree if parent else await _load_journal(dependencies, input, handle)
    )
    if parent:
        _register_secrets(journal.redactor, spec, dependencies.provider)
    run_id = input.run_id if parent and input.run_id else journal.root_id

    validation.check_tool_limits(input)
    parent_ids = (parent.run.state.id, parent.call_id) if parent else (None, None)
    started = build_run_started(input, dependencies.clock.new_id(), *parent_ids)
    if (state := journal.state.nodes.get(run_id)) is not None:
        check_resumable(state.started, started)
    if journal.failure is None:
        list(iter_new_decisions(journal.state, input.decisions))  # validates all of them

    config = _build_config(
        dependencies, input, state, journal.redactor, is_child=parent is not None
    )
    preamble = get_preamble(spec, config.capability, journal.get_timestamp())
    elapsed = state.get_elapsed_seconds(state.updated_at) if state else 0
    deadline = called_at + float(config.limits.get("seconds", inf)) - elapsed
    parent_node = parent.run.budget.node if parent else None
    metered_keys = validation.list_metered_keys(list_account_limits(config, parent_node))
    described = await _describe_models(dependencies, spec, preamble, metered_keys, deadline)

    if state is None:
        path = (*parent.run.state.started.path, spec.name) if parent else ()
        journal.record_entry(run_id, path, started)
        state = journal.state.nodes[run_id]
    if parent is None:
        tree = TreeRuntime(run_node, BudgetLedger(), journal.state.nodes.keys() - {run_id})
    else:
        tree = parent.run.tree
    models = _build_models(dependencies, config, state, described, preamble)
    node_journal = NodeJournal(journal, state)
    run = _build_run(dependencies, tree, parent, handle, input, config, node_journal, models)
    if state.stopped and state.stopped.termination.kind == TerminationKind.COMPLETED:
        handle.mark_ended()
        if parent is None:
            journal.events.publish_entry(state.stopped)
    else:
        _acquire_run(run, preamble, journal.get_monotonic_time() - called_at)
    return run


async def _load_journal(
    dependencies: LoopDependencies, input: NodeInput[Any], handle: RunHandle
) -> TreeJournal:
    validation.check_shared_budgets(dependencies, input)
    requested_id = get_requested_run_id(input)
    run_id = requested_id or dependencies.clock.new_id()
    sinks = [*dependencies.sinks, handle.sink] if handle.sink else dependencies.sinks
    events = EventDispatcher(run_id, sinks, Redactor())
    journal = TreeJournal(dependencies.store, run_id, dependencies.clock, events)
    _register_secrets(journal.redactor, input.spec, dependencies.provider)
    if requested_id:
        await journal.load_entries()
    return journal


async def _describe_models(
    dependencies: LoopDependencies,
    spec: NodeSpec[Any],
    preamble: CompiledPreamble,
    metered_keys: set[str],
    deadline: float,
) -> list[DescribedModel]:
    """Describe and check the models. At `deadline`, the remaining ones stay undescribed."""
    models = [DescribedModel(p, None) for p in list_providers(spec, dependencies.provider)]
    with anyio.CancelScope(deadline=deadline) if deadline < inf else nullcontext():
        for index, (provider, _) in enumerate(models):
            models[index] = await describe_model(provider, preamble.preamble)
        await validation.check_enforceable_limits(dependencies, spec, metered_keys, models)
    return models


def _register_secrets(redactor: Redactor, spec: NodeSpec[Any], default_provider: Provider) -> None:
    """Cover the descendants too, since a tool can expose their keys before they start."""
    for provider in (default_provider, spec.model, spec.summary_model, *spec.fallbacks):
        if get_secrets := getattr(provider, "get_secrets", None):
            redactor.add_source(get_secrets)
    for child in spec.iter_child_specs():
        _register_secrets(redactor, child, default_provider)


def _build_config(
    dependencies: LoopDependencies,
    input: NodeInput[Any],
    stored: NodeState | None,
    redactor: Redactor,
    is_child: bool,
) -> RunConfig:
    spec = input.spec
    capability = dependencies.capability & spec.capability & (input.capability or UNLIMITED)
    if stored and stored.opened and stored.opened.capability:
        capability &= stored.opened.capability  # a resume can only narrow it
    return RunConfig(
        spec,
        *resolve_limits((dependencies.defaults, spec.budget, input.budget), dependencies.ceiling),
        shared_budgets=input.shared_budgets,
        capability=capability,
        wrap_up=is_child if spec.wrap_up is None else spec.wrap_up,
        tuning=dependencies.tuning,
        redactor=redactor,
    )


def _build_models(
    dependencies: LoopDependencies,
    config: RunConfig,
    state: NodeState,
    described: list[DescribedModel],
    preamble: CompiledPreamble,
) -> ModelChain:
    max_tokens, max_context = config.spec.settings.max_tokens, config.spec.max_context
    limits = [ModelLimits(*d, state, config.tuning, max_tokens, max_context) for d in described]
    strategy = dependencies.context_strategy
    return ModelChain([RequestBuilder(model, preamble, strategy) for model in limits], state)


def _build_run(
    dependencies: LoopDependencies,
    tree: TreeRuntime,
    parent: ParentCall | None,
    handle: RunHandle,
    input: NodeInput[Any],
    config: RunConfig,
    journal: NodeJournal,
    models: ModelChain,
) -> NodeRun:
    state, clock = journal.state, dependencies.clock
    controller = RunController(journal, config, handle, parent.run.controller if parent else None)
    ledger_node = LedgerNode(state, config, models, parent.run.budget.node if parent else None)
    budget = NodeBudget(tree.ledger, ledger_node, journal, controller, clock)
    streams_text = parent is None or parent.streams_text
    return NodeRun(
        dependencies=dependencies,
        tree=tree,
        parent=parent,
        input=input,
        config=config,
        state=state,
        journal=journal,
        controller=controller,
        models=models,
        budget=budget,
        model_caller=ModelCaller(config, journal, controller, budget, models, clock, streams_text),
        loop_detector=LoopDetector(config.spec.detectors),
    )


def _acquire_run(run: NodeRun, preamble: CompiledPreamble, startup_seconds: float) -> None:
    """Record `RunOpened`, which supersedes any earlier worker, and the input's decisions."""
    tree, config = run.journal.tree, run.config
    for node in () if run.parent else tree.state.nodes.values():
        if lost_attempt := node.spend.in_flight:
            run.budget.leases.settle_lease(lost_attempt.hold_id, get_usage_spend(lost_attempt.hold))
    models = [builder.model for builder in run.models.builders]
    run.journal.record_entries(
        RunOpened(
            writer=run.dependencies.clock.new_id(),
            name=config.spec.name,
            parent_call_id=run.state.started.parent_call_id,
            model=models[0].name,
            models=tuple([ModelFacts.from_info(model.name, model.info) for model in models]),
            instructions=preamble.preamble.instructions,
            tools=preamble.tool_names,
            limits=dict(config.limits),
            clamped=config.clamped_keys,
            capability=None if config.capability is UNLIMITED else config.capability,
            startup_seconds=startup_seconds,
        )
    )
    if run.input.decisions and tree.failure is None:
        approvals = Approvals(run.journal, None, run.input.approval_scope, run.can_pause)
        for node, decision in iter_new_decisions(tree.state, run.input.decisions):
            approvals.record_decision(node, decision)
    run.controller.start_deadline()
