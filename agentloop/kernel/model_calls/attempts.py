"""A model call: reserve, stream and settle one attempt, and repeat it after a transient fault."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import anyio

from agentloop.errors import MisuseError
from agentloop.events import AUXILIARY_PURPOSES, AttemptEnded
from agentloop.kernel.budget.accounts import InsufficientBudget
from agentloop.kernel.budget.node_budget import NodeBudget
from agentloop.kernel.budget.validation import check_model_limits, list_metered_keys
from agentloop.kernel.model_calls.accounting import NOT_SENT, build_attempt_result
from agentloop.kernel.model_calls.retries import RetryPolicy, detect_retry_storm
from agentloop.kernel.model_calls.streaming import ReplyReader, convert_provider_error
from agentloop.kernel.requests.builder import ModelChain
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.runtime.controller import RunController
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.runtime.model_info import fetch_model_info
from agentloop.kernel.terminations import build_block_termination
from agentloop.provider import Fault, ProviderError
from agentloop.termination import Termination
from agentloop.util.clock import Clock

type ModelCallOutcome = AttemptEnded | InsufficientBudget | Termination
"""A `Termination` is a retry storm, or a safety block of a call other than a turn."""


@dataclass(slots=True, eq=False, repr=False)
class ModelCaller:
    config: RunConfig
    journal: NodeJournal
    controller: RunController
    budget: NodeBudget
    models: ModelChain
    clock: Clock
    streams_text: bool

    async def call_model(
        self, plan_request: Callable[[], PlannedRequest], first: PlannedRequest | None = None
    ) -> ModelCallOutcome:
        """Make attempts until one needs no retry. `plan_request` plans each one after `first`."""
        planned, state = first or plan_request(), self.journal.state
        has_fallback = planned.purpose == "turn" and self.models.has_fallback
        retry_policy = RetryPolicy(self.config.tuning, has_fallback)
        while True:
            describe_fault = None
            if not planned.model.is_described:
                describe_fault = await self._describe_model(planned)
                planned = plan_request()
            reserved = await self.budget.reserve_model_call(planned)
            if isinstance(reserved, InsufficientBudget):
                return reserved
            ended = await self._run_attempt(reserved, describe_fault)
            if ended.fault and ended.fault.kind == "refused" and ended.purpose != "turn":
                return build_block_termination(ended.model, ended.fault)
            if ended.fault is None or state.recovery.exceeded_limit or planned.is_optional:
                return ended
            if (retry := retry_policy.plan_retry(ended.fault, self.clock.jitter())) is None:
                return ended
            self.journal.record_entries(retry)
            detectors = self.config.spec.detectors
            if storm := detect_retry_storm(detectors, state.recovery, state.updated_at):
                return storm
            await self.journal.commit_entries()
            await anyio.sleep(retry.delay)
            planned = plan_request()

    async def _describe_model(self, planned: PlannedRequest) -> Fault | None:
        """Return a fault if the model cannot be described and a token or usd limit requires it."""
        model, metered_keys = planned.model, list_metered_keys(self.budget.node.list_limits())
        await self.journal.commit_entries()
        try:
            info = await fetch_model_info(model.provider, planned.request.preamble)
            check_model_limits(model.name, info, metered_keys)
        except MisuseError as error:
            return Fault("bad_request", str(error), billable=False)
        except Exception as error:
            fault = convert_provider_error(error, self.journal.tree.redactor)
            kind = fault.kind if isinstance(error, ProviderError) else "connection"
            return replace(fault, kind=kind, billable=False) if metered_keys else None
        model.set_info(info)
        return None

    async def _run_attempt(
        self, planned: PlannedRequest, describe_fault: Fault | None
    ) -> AttemptEnded:
        journal = self.journal
        started = journal.state.spend.in_flight
        assert started is not None
        publishes_deltas = self.streams_text and planned.purpose not in AUXILIARY_PURPOSES
        reader = ReplyReader(journal, planned, publishes_deltas)
        fault: Fault | None = NOT_SENT
        is_interrupted = True
        try:
            await journal.commit_entries()
            await self.controller.raise_if_interrupted()
            fault = describe_fault
            if fault is None and started.hold_id is None:
                fault = await reader.read_reply()
            elif fault is None and started.hold_id is not None:
                async with anyio.create_task_group() as renewal:
                    renewal.start_soon(self.budget.leases.renew_lease_forever, started.hold_id)
                    fault = await reader.read_reply()
                    renewal.cancel_scope.cancel()
            is_interrupted = False
        finally:
            ended, input_dropped = build_attempt_result(
                self.models.current,
                planned,
                started,
                reader.reply,
                fault,
                is_interrupted,
                reader.first_chunk_seconds,
            )
            self.budget.settle_model_call(ended)
            if input_dropped is not None:
                journal.record_entries(input_dropped)
        if started.hold_id is not None:
            await journal.commit_entries()  # other runs may be waiting for this reservation
        return ended
