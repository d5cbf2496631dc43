"""Cancellation, the deadline, steering and the termination of one call of `run_node`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentloop.events import EventSink, RunStopped, Steered
from agentloop.kernel.component_errors import RunAbort
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.result import compute_total_usage
from agentloop.kernel.terminations import CANCELLED, build_limit_termination
from agentloop.nodes.output import ValidatedOutput
from agentloop.termination import LimitDetail, Termination
from agentloop.values.receipt import Artifact
from agentloop.values.usage import to_decimal

_SINK_GRACE_SECONDS = 0.1


@dataclass(slots=True, eq=False, repr=False)
class RunHandle:
    """The caller's side of a run. It exists before the run is opened."""

    sink: EventSink | None = None
    on_open: Callable[[str], Awaitable[None]] | None = None
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    steering_queue: list[str] = field(default_factory=list)
    is_stop_requested: bool = False
    has_ended: bool = False
    shielded_scopes: list[anyio.CancelScope] = field(default_factory=list)
    """Those of the running writes of the run and its descendants, which have a grace period."""

    def request_stop(self, force: bool = False) -> None:
        self.is_stop_requested = True
        for scope in (self.cancel_scope, *(self.shielded_scopes if force else ())):
            scope.cancel()

    def mark_ended(self) -> None:
        self.has_ended = True


class RunController:
    def __init__(
        self,
        journal: NodeJournal,
        config: RunConfig,
        handle: RunHandle,
        parent: RunController | None,
    ) -> None:
        self.handle = handle
        self._journal, self._state, self._config = journal, journal.state, config
        self._ancestors: tuple[RunController, ...] = (parent, *parent._ancestors) if parent else ()
        self.validated_outputs: dict[str, Any] = parent.validated_outputs if parent else {}
        """By run id, for the whole tree. A second validation could give different values."""
        self._open_artifacts: dict[str, list[Artifact]] = {}

    def track_artifacts(self, call_id: str, artifacts: list[Artifact]) -> None:
        """Until `pop_artifacts`, a termination stores whatever the call has added to the list."""
        self._open_artifacts[call_id] = artifacts

    def pop_artifacts(self, call_id: str) -> tuple[Artifact, ...]:
        return tuple(self._open_artifacts.pop(call_id))

    def shield_write(self, scope: anyio.CancelScope) -> None:
        """Until `release_write`, only a deadline, a forced stop or the grace period ends it."""
        scope.shield = True
        for run in (self, *self._ancestors):
            scope.deadline = min(scope.deadline, run.handle.cancel_scope.deadline)
            run.handle.shielded_scopes.append(scope)

    def release_write(self, scope: anyio.CancelScope) -> None:
        for run in (self, *self._ancestors):
            run.handle.shielded_scopes.remove(scope)

    @contextmanager
    def start_grace_on_error(self) -> Iterator[None]:
        """If the block is cancelled or raises, limit shielded writes to `stop_grace` seconds."""
        try:
            yield
        except BaseException:
            deadline = self._journal.tree.get_monotonic_time() + self._config.tuning.stop_grace
            for scope in self.handle.shielded_scopes:
                scope.deadline = min(scope.deadline, deadline)
            raise

    def start_deadline(self) -> None:
        if limit := self._config.limits.get("seconds"):
            elapsed = self._state.get_elapsed_seconds(self._journal.tree.get_timestamp())
            self.handle.cancel_scope.deadline = anyio.current_time() + (float(limit) - elapsed)

    async def begin_step(self) -> bool:
        """Apply cancellation and steering between two steps. Return false if the run has ended."""
        if self._state.stopped:
            return False
        await self.raise_if_interrupted()
        self._record_steering()
        return True

    async def raise_if_interrupted(self) -> None:
        """Raise if the run must not cause another effect."""
        if self._journal.tree.failure is not None:
            raise RunAbort
        for run in (self, *self._ancestors):  # a timer fires only when the event loop gets control
            scope = run.handle.cancel_scope
            if "seconds" in run._config.limits and scope.deadline <= anyio.current_time():
                scope.cancel()
        await checkpoint_if_cancelled()

    def terminate_run(
        self, termination: Termination, output: ValidatedOutput | None = None
    ) -> None:
        self.handle.mark_ended()
        self._record_steering()
        if output is not None:
            self.validated_outputs[self._state.id] = output.value
        usage, text = compute_total_usage(self._state), output.text if output else None
        artifacts = tuple([a for emitted in self._open_artifacts.values() for a in emitted])
        stopped = RunStopped(termination=termination, usage=usage, output=text, artifacts=artifacts)
        self._journal.record_entries(stopped)

    async def drain_final_events(self) -> None:
        """Wait for async sinks, for at most `_SINK_GRACE_SECONDS` past the run's deadline."""
        tree = self._journal.tree
        if tree.events.backlog:
            deadline = max(self.handle.cancel_scope.deadline, tree.get_monotonic_time())
            with anyio.CancelScope(deadline=deadline + _SINK_GRACE_SECONDS):
                await tree.events.drain_backlog()

    def get_time_limits(self) -> list[LimitDetail]:
        """Return the `seconds` limits of the run and its ancestors."""
        return [limit for run in (self, *self._ancestors) if (limit := run._get_time_limit())]

    def get_interruption_cause(self) -> Termination:
        """Return the termination for the cancellation or failure that reached this run."""
        root_first = (*reversed(self._ancestors), self)
        failure = self._journal.tree.failure
        if failure is not None and not root_first[0].handle.is_stop_requested:
            return failure
        for run in root_first:
            if run.handle.is_stop_requested:
                break
            if run.handle.cancel_scope.cancel_called and (detail := run._get_time_limit()):
                return build_limit_termination(detail, "seconds" in run._config.clamped_keys)
        return CANCELLED

    def _get_time_limit(self) -> LimitDetail | None:
        if (limit := self._config.limits.get("seconds")) is None:
            return None
        elapsed = self._state.get_elapsed_seconds(self._journal.tree.get_timestamp())
        return LimitDetail("seconds", limit, to_decimal(round(elapsed, 3)), self._state.scope)

    def _record_steering(self) -> None:
        while self.handle.steering_queue:
            self._journal.record_entries(Steered(text=self.handle.steering_queue.pop(0)))
