"""Runs a worker's call of `run_node` or `stream`, and injects external faults into it."""

import asyncio
import traceback
from functools import cache, partial

import anyio
from anyio.lowlevel import checkpoint

from agentloop import AgentLoop, MisuseError, NodeInput, ReasoningDelta, SharedBudget, TextDelta
from agentloop.testing import SeededClock
from tests.simulation.agents import FaultyContext, build_budget, build_capability, evaluate_policy
from tests.simulation.checks import exchanges, termination
from tests.simulation.store import FaultyStore
from tests.simulation.world import CURRENT_NODE, CURRENT_WORKER, Invariant

_DEADLOCK_TIMEOUT = 50_000.0  # virtual seconds
_STREAM_ONLY_FAULTS = ("stop", "exit_stream", "steer")
_INTERRUPTIONS = ("stop", "stop", "exit_stream", "cancel", "native_cancel")


async def _call_soon(callback):
    await anyio.sleep(0.1)
    callback()


class Process:
    def __init__(self, worker, spec, start_second_writer=None):
        self._worker, self._world, self._rng = worker, worker.world, worker.world.rng
        self._spec, self._start_second_writer = spec, start_second_writer
        self._stream = self._native_task = None
        self._reader_scope = anyio.CancelScope()

    async def run_worker(self):
        worker = self._worker
        CURRENT_WORKER.set(worker)
        CURRENT_NODE.set(worker.job.root)
        async with anyio.create_task_group() as self._task_group:
            faults = self._schedule_faults()
            uses_stream = self._rng.draw_bool(0.15) or not faults.isdisjoint(_STREAM_ONLY_FAULTS)
            call = partial(self._call_kernel, self._stream_node if uses_stream else self._run_node)
            self._task_group.start_soon(self._detect_deadlock)
            await (self._run_in_native_task(call) if "native_cancel" in faults else call())
            self._task_group.cancel_scope.cancel()

    async def _call_kernel(self, entry_point):
        world, worker = self._world, self._worker
        try:
            with worker.cancel_scope:
                worker.result = await entry_point(self._build_loop(), self._build_input())
        except anyio.get_cancelled_exc_class():
            if "native_cancel" not in worker.injected_faults:
                message = "The run raised a cancellation that was not requested."
                world.add_violation(Invariant.TERMINATION, message)
        except BaseException as error:
            if worker.alive:
                trace = "".join(traceback.format_exception(error))
                world.add_violation(Invariant.TERMINATION, f"The run raised {error!r}\n{trace}")
        worker.has_returned = True
        world.add_trace(worker.name, "returned", worker.result and worker.result.termination)
        termination.check_return(worker)

    async def _run_in_native_task(self, call):
        self._native_task = asyncio.create_task(call())
        await self._native_task

    async def _detect_deadlock(self):
        await anyio.sleep(_DEADLOCK_TIMEOUT)
        self._world.add_violation(Invariant.TERMINATION, "The run deadlocked.")
        self._worker.inject_crash()

    def _build_loop(self):
        worker, plan = self._worker, self._world.plan
        has_slow_sink = self._rng.draw_bool(0.15)
        return AgentLoop(
            self._spec.model,
            store=FaultyStore(worker),
            on_event=[self._record_event, self._delay_event]
            if has_slow_sink
            else self._record_event,
            policy=evaluate_policy if plan.has_policy else None,
            defaults=build_budget(worker.job.default_limits),
            ceiling=build_budget(worker.job.max_limits),
            capability=build_capability(plan.capability),
            context_strategy=FaultyContext() if "strategy_raises" in worker.fault_rates else None,
            tuning=plan.tuning,
            clock=SeededClock(self._rng.getrandbits(64)),
        )

    def _build_input(self):
        worker, job = self._worker, self._worker.job
        return NodeInput(
            self._spec,
            job.root.prompt,
            budget=build_budget(job.root.requested_limits),
            shared_budgets=[
                SharedBudget(
                    account.scope.removeprefix("shared:"), build_budget(account.requested_limits)
                )
                for account in job.shared_accounts
            ],
            capability=build_capability(worker.capability),
            history=job.history,
            run_id=job.run_id,
            decisions=worker.decisions,
            approval_scope=job.approval_scope,
        )

    def _record_event(self, event):
        if isinstance(event, TextDelta | ReasoningDelta):
            exchanges.check_delta(self._worker, event)
        else:
            self._worker.events.append(event)
        self._worker.advance_tick()
        if self._worker.draw_fault("sink_raises"):
            raise RuntimeError("The sink has a bug.")

    async def _delay_event(self, event):
        await self._worker.simulate_latency(0.05)

    async def _run_node(self, loop, node_input):
        return await loop.run_node(node_input)

    async def _stream_node(self, loop, node_input):
        read_delay = self._rng.choice((None, None, 0, 5.0))
        self._world.coverage.add("caller: slow reader" if read_delay else "caller: reader")
        async with loop.stream(node_input) as self._stream:
            with self._reader_scope:
                async for _ in self._stream:
                    if read_delay is not None:
                        await anyio.sleep(read_delay)
        return self._stream.result

    def _schedule_faults(self):
        """Choose the external faults and a tick for each, and return the faults' names."""
        worker, rng = self._worker, self._rng
        is_trio = self._world.plan.backend == "trio"
        actions = {
            "crash": worker.inject_crash,
            "cancel": worker.cancel_scope.cancel,
            "native_cancel": None if is_trio else self._cancel_native_task,
            "stop": self._stop_stream,
            "exit_stream": self._reader_scope.cancel,
            "steer": self._send_steering_message,
            "second_writer": self._start_second_writer,
        }
        faults = [
            fault
            for fault, action in actions.items()
            if action and rng.draw_bool(worker.fault_rates.get(fault, 0))
        ]
        for fault in faults + ["steer"] * ("steer" in faults):
            tick = rng.draw_log_uniform(1, 300) if rng.draw_bool(0.3) else rng.randint(1, 100)
            inject_fault = partial(self._inject_fault, fault, actions[fault])
            defer_fault = partial(self._task_group.start_soon, self._call_after_delay, inject_fault)
            is_immediate = fault != "native_cancel" and rng.draw_bool(0.4)
            worker.scheduled_faults[tick] = inject_fault if is_immediate else defer_fault
        if "stop_during_write" in worker.fault_rates:
            kinds = [kind for kind in _INTERRUPTIONS if actions[kind]]
            faults.append(kind := self._world.secondary_rng.choice(kinds))
            inject_once = cache(partial(self._inject_fault, kind, actions[kind]))
            worker.interrupt_write = partial(self._task_group.start_soon, _call_soon, inject_once)
        return set(faults)

    async def _call_after_delay(self, callback):
        """Call `callback` at one of the kernel's internal checkpoints, between two ticks."""
        await anyio.sleep(self._rng.choice((0, 0, 0, 0.005, 0.3)))
        for _ in range(self._rng.randrange(4)):
            await checkpoint()
        callback()

    def _inject_fault(self, fault, action):
        worker = self._worker
        if worker.has_returned or (fault in _STREAM_ONLY_FAULTS and self._stream is None):
            return
        worker.record_fault(fault)
        if fault not in ("steer", "second_writer") and worker.interrupted_at is None:
            worker.interrupted_at = anyio.current_time()
        action()

    def _cancel_native_task(self):
        self._native_task.cancel()

    def _stop_stream(self):
        mode = "graceful"
        if "stop_during_write" in self._worker.fault_rates:
            mode = self._world.secondary_rng.choice(("graceful", "forced", "forced later"))
        if mode == "forced":
            self._force_stop()
            return
        self._stream.stop()
        if mode == "forced later":
            self._task_group.start_soon(_call_soon, self._force_stop)

    def _force_stop(self):
        self._world.coverage.add("caller: forced stop")
        if self._worker.forced_at is None:
            self._worker.forced_at = anyio.current_time()
        self._stream.stop(force=True)

    def _send_steering_message(self):
        text = f"Also mind point {self._world.allocate_id()}."
        try:
            self._stream.steer(text)
        except MisuseError:
            self._world.coverage.add("caller: steered after termination")
        else:
            self._worker.steering_messages.append(text)
