"""The caller of a job: starts workers, decides approvals, raises limits and resumes the run."""

import anyio

from agentloop import fold
from tests.simulation.agents import build_spec, decide_approval
from tests.simulation.checks import (
    budget,
    effects,
    executions,
    history,
    journal,
    redaction,
    repeated_calls,
    success,
    termination,
)
from tests.simulation.coverage import record_coverage
from tests.simulation.plan import CapabilityPlan
from tests.simulation.process import Process
from tests.simulation.world import Job, Node, Worker

_MAX_ATTEMPTS = 4


async def run_jobs(world):
    spec = build_spec(world.plan.root)
    initial_task_count = len(anyio.get_running_tasks())
    async with anyio.create_task_group() as task_group:
        for _ in range(world.plan.job_count):
            task_group.start_soon(_run_conversation, world, spec)
    await termination.check_no_leaked_tasks(world, initial_task_count)
    await budget.check_shared_accounts(world)


async def _run_conversation(world, spec):
    messages = await Caller(world, spec, ()).run_job()
    if messages and world.rng.draw_bool(0.15):
        world.coverage.add("caller: follow-up with history")
        await Caller(world, spec, messages).run_job()


class Caller:
    def __init__(self, world, spec, messages):
        self._world, self._spec, self._rng = world, spec, world.rng
        plan, run_id = world.plan, f"job{world.allocate_id()}"
        root = Node("", plan.draw_limits(), agent=plan.root, prompt=f"Do {run_id}.")
        root.capabilities = [plan.capability, plan.root.capability]
        accounts = list(self._rng.draw_subset(world.shared_accounts.values(), 0.9))
        approval_scope = self._rng.draw_optional(0.4, "team")
        self._job = Job(
            run_id, root, plan.default_limits, plan.max_limits, accounts, messages, approval_scope
        )
        self._decisions = ()
        self._stored_result = None
        world.jobs.append(self._job)

    async def run_job(self):
        """Attempt the job with faults, then possibly without them, and return its messages."""
        for _ in range(_MAX_ATTEMPTS):
            await self._run_attempt(self._world.plan.fault_rates)
            if self._is_completed or self._rng.draw_bool(0.15):
                break
            self._prepare_resume()
        if self._rng.draw_bool(0.15 if self._is_completed else 0.5):
            await self._run_fault_free_attempt()
        return self._stored_result and self._stored_result.messages

    @property
    def _is_completed(self):
        result = self._stored_result
        return result is not None and result.termination.kind == "completed"

    def _prepare_resume(self, is_fault_free=False):
        world, job, rng, result = self._world, self._job, self._rng, self._stored_result
        if result is None:
            return
        if rng.draw_bool(0.1):
            world.coverage.add("caller: resumed with other models and tools")
            self._spec = build_spec(world.plan.draw_revised_root())
        calls = rng.draw_subset(result.pending, 1 if is_fault_free else 0.8)
        resent_decisions = [
            self._revise_decision(decision) for decision in rng.draw_subset(self._decisions, 0.5)
        ]
        new_decisions = [decide_approval(world, job, call, is_fault_free) for call in calls]
        self._decisions = (*resent_decisions, *new_decisions)
        if result.termination.kind in ("budget_exhausted", "max_turns") and rng.draw_bool(0.8):
            world.coverage.add("caller: raised limits")
            factor = rng.choice((2, 4))
            job.root.requested_limits = _scale_limits(budget.resolve_limits(job, job.root), factor)
            for account in rng.draw_subset(job.shared_accounts, 0.5):
                account.requested_limits = _scale_limits(account.requested_limits, factor)

    def _revise_decision(self, decision):
        if not (decision.approved and self._rng.draw_bool(0.3)):
            return decision
        self._world.coverage.add("caller: revoked an approval")
        self._job.decisions[decision.call.node_id, decision.call.call_id] = False, False
        return decision.call.deny("On second thoughts, no.")

    async def _run_fault_free_attempt(self):
        """Resume without faults or limits, and check that the run recovers."""
        job = self._job
        self._prepare_resume(is_fault_free=True)
        job.root.requested_limits = dict.fromkeys(budget.resolve_limits(job, job.root))
        job.max_limits, job.shared_accounts = {}, []
        (worker,) = await self._run_attempt({}, is_fault_free=True)
        termination.check_recovery(worker)

    async def _run_attempt(self, fault_rates, is_fault_free=False):
        world, job, workers = self._world, self._job, []

        def start_worker(start_second_writer=None):
            capability = CapabilityPlan() if is_fault_free else world.plan.draw_capability()
            worker = Worker(world, job, fault_rates, capability, self._decisions, is_fault_free)
            workers.append(worker)
            world.add_trace(worker.name, "starts", budget.resolve_limits(job, job.root), capability)
            task_group.start_soon(Process(worker, self._spec, start_second_writer).run_worker)

        async with anyio.create_task_group() as task_group:
            start_worker(start_second_writer=start_worker)
        await self._check_invariants(workers)
        return workers

    async def _check_invariants(self, workers):
        world, job = self._world, self._job
        entries = await world.store.load(job.run_id)
        previous_result = self._stored_result
        self._stored_result = stored_result = fold(entries, self._spec) if entries else None
        for worker in workers:
            termination.check_worker(worker, has_second_writer=len(workers) > 1)
            journal.check_worker(worker, self._spec, previous_result)
            success.check_steering(worker)
            executions.check_worker(worker)
            redaction.check_worker(worker)
            record_coverage(worker)
            result = worker.result
            if worker.alive and result and result != stored_result and worker.written_entries:
                history.check_result(world, job, result)
                success.check_result(world, job, result)
        if stored_result is not None:
            budget.check_result(world, job, stored_result)
            effects.check_receipts(world, job, stored_result)
            executions.check_stored_artifacts(world, job, stored_result)
            repeated_calls.check_journal(world, job, entries)
            success.check_result(world, job, stored_result)
            history.check_result(world, job, stored_result)
            history.check_journal(world, entries)


def _scale_limits(limits, factor):
    return {key: limit * factor for key, limit in limits.items()}
