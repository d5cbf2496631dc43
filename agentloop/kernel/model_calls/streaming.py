"""Reading of one response stream. Only this module calls `Provider.stream`."""

from contextlib import aclosing
from dataclasses import replace
from math import inf

import anyio

from agentloop.events import ReasoningDelta, TextDelta
from agentloop.kernel.component_errors import format_error
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.provider import Fault, KeepAlive, ProviderError, ReasoningChunk, TextChunk
from agentloop.reply.accumulator import Accumulator
from agentloop.util.redaction import Redactor
from agentloop.util.sanitization import sanitize_text

_FAULTS_IGNORED_AFTER_FINISH = ("connection", "cut", "stall")  # only the usage can be missing
_HIDDEN_REASONING_TIMEOUTS = 12  # stall timeouts: one hour by default, which is Anthropic's limit


def convert_provider_error(error: Exception, redactor: Redactor) -> Fault:
    if isinstance(error, ProviderError):
        return replace(
            error.fault, message=redactor.redact_error(sanitize_text(error.fault.message))
        )
    return Fault("bad_response", f"The provider raised {format_error(error, redactor)}")


class ReplyReader:
    def __init__(
        self, journal: NodeJournal, planned: PlannedRequest, publishes_deltas: bool
    ) -> None:
        self._tree, self._planned = journal.tree, planned
        self.first_chunk_seconds: float | None = None
        self._publishes_deltas = publishes_deltas and journal.tree.events.has_sinks
        publish_event = journal.tree.events.publish_event
        run_id, path = journal.state.id, journal.state.started.path

        def publish_delta(chunk: TextChunk | ReasoningChunk) -> None:
            delta_type = TextDelta if type(chunk) is TextChunk else ReasoningDelta
            publish_event(delta_type(sanitize_text(chunk.text), run_id, path))

        self.reply = Accumulator(publish_delta if self._publishes_deltas else None)

    async def read_reply(self) -> Fault | None:
        """Accumulate the response into `reply`. Return the fault, unless the reply is complete."""
        stall_timeout = self._planned.model.info.stall_timeout
        fault = None
        deadline = self._tree.get_monotonic_time() + 1.01 * stall_timeout
        with anyio.CancelScope(deadline=deadline) as stall_scope:
            try:
                await self._read_chunks(stall_scope)
            except Exception as error:
                fault = convert_provider_error(error, self._tree.redactor)
        if stall_scope.cancelled_caught:
            fault = Fault("stall", f"The stream had no content for {stall_timeout:g} seconds.")
        if self.reply.finish is None:
            return fault or Fault("cut", "The stream ended before the reply was complete.")
        return None if fault is None or fault.kind in _FAULTS_IGNORED_AFTER_FINISH else fault

    async def _read_chunks(self, stall_scope: anyio.CancelScope) -> None:
        """The hot path. Setting a deadline is slow, so it moves in steps of 1% of the timeout."""
        model, events, publishes_deltas = (
            self._planned.model,
            self._tree.events,
            self._publishes_deltas,
        )
        get_time, add_chunk = self._tree.get_monotonic_time, self.reply.add_chunk
        stall_timeout = model.info.stall_timeout
        step, advance_at = stall_timeout / 100, -inf
        sent_at = content_at = get_time()
        async with aclosing(model.provider.stream(self._planned.request)) as chunks:
            async for chunk in chunks:
                if not add_chunk(chunk):
                    if type(chunk) is KeepAlive and self._is_reasoning_hidden():
                        limit = content_at + _HIDDEN_REASONING_TIMEOUTS * stall_timeout
                        stall_scope.deadline = min(get_time() + step + stall_timeout, limit)
                    continue
                if publishes_deltas and events.backlog:
                    stall_scope.deadline, advance_at = inf, -inf  # a slow sink is not a stall
                    await events.drain_backlog()
                if (now := get_time()) > advance_at:
                    if not now + stall_timeout <= stall_scope.deadline <= now + 2 * stall_timeout:
                        stall_scope.deadline = now + step + stall_timeout
                    content_at, advance_at = now, stall_scope.deadline - stall_timeout
                    if self.first_chunk_seconds is None:
                        self.first_chunk_seconds = now - sent_at

    def _is_reasoning_hidden(self) -> bool:
        if self.reply.last_finish or self.reply.is_writing_output:
            return False
        return self._planned.model.info.hides_reasoning
