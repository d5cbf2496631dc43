"""A simulated model server with its own tokenizer, prices, limits and injected faults."""

import re
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from itertools import count

import anyio

from agentloop import Media, Provider, Usage
from agentloop.messages import ToolCall
from agentloop.provider import Fault, Finish, KeepAlive, ModelInfo, ProviderError, UsageChunk
from agentloop.values.usage import Price
from tests.simulation.checks import budget, effects, exchanges, history, redaction, termination
from tests.simulation.irregular_streams import rewrite_reply
from tests.simulation.replies import ReplyGenerator
from tests.simulation.world import API_KEY, CURRENT_NODE, CURRENT_WORKER, Exchange

_TOKEN_PATTERN = re.compile(r"\w{1,8}|[^\w\s]{1,4}")
_LONG_CONTEXT_THRESHOLD = 2000  # prices double above this number of input tokens
_STALL_TIMEOUT = 30.0
_PING_INTERVAL = 20.0
_MAX_ADAPTATIONS = 8  # for each worker; the kernel accepts as many for each call


class SimulatedProvider(Provider):
    def __init__(self, plan):
        self.name, self._plan = plan.name, plan

    async def describe(self, preamble):
        worker, plan, started_at = CURRENT_WORKER.get(), self._plan, anyio.current_time()
        try:
            await worker.simulate_latency(None if plan.declares_limits else 0.1)
            if worker.draw_fault("describe_hangs"):
                await anyio.sleep_forever()
        finally:
            budget.check_describe_time(worker, started_at)
        if worker.draw_fault("describe_fails"):
            message = f"The model list is unavailable.{worker.draw_secret_suffix()}"
            errors = (OSError(message), ProviderError(Fault("server", message, 503)))
            raise worker.world.secondary_rng.choice(errors)
        return ModelInfo(
            issuer=plan.name,
            context_window=plan.context_window if plan.declares_limits else None,
            max_output_tokens=plan.max_output_tokens if plan.declares_limits else None,
            price=self._get_price,
            reasons=plan.reasoning is not None,
            hides_reasoning=plan.reasoning == "hidden",
            stall_timeout=_STALL_TIMEOUT,
        )

    def get_secrets(self):
        return (API_KEY,)

    async def count_tokens(self, request):
        if not self._plan.counts_tokens:
            return None
        worker = CURRENT_WORKER.get()
        redaction.check_value(worker.world, "a request", request.messages)
        await worker.simulate_latency(0.1)
        if worker.draw_fault("count_fails"):
            await anyio.sleep(worker.world.rng.choice((0, 1000)))
            raise ProviderError(Fault("server", "Token counting failed.", 500, billable=False))
        worker.world.coverage.add("model: counted tokens")
        return self._count_input_tokens(request)

    async def stream(self, request):
        worker, node = CURRENT_WORKER.get(), CURRENT_NODE.get()
        world, plan = worker.world, self._plan
        termination.check_not_stopped(worker, "request")
        worker.advance_tick()
        if not worker.alive:
            await anyio.sleep_forever()
        attempt = budget.check_request(worker, node)
        history.check_request(worker, node, request, self.name)
        effects.check_offered_tools(worker, node, request)
        redaction.check_value(world, "a request", request.messages)
        exchange = Exchange(self.name, request, attempt is not None and attempt.purpose == "turn")
        exchanges.check_request(worker, node, exchange)
        if exchange.is_turn:
            node.request_index = len(world.trace)
        input_tokens = self._count_input_tokens(request)
        world.add_trace(worker.name, node.run_id, "request", input_tokens, request.max_tokens)
        if fault := self._draw_rejection(worker, request, input_tokens):
            world.coverage.add(f"rejection: {fault.kind}")
            exchange.fault, exchange.is_refused = fault, fault.kind == "refused"
            message = fault.message + worker.draw_secret_suffix()
            raise ProviderError(replace(fault, message=message, billable=False))

        generator = ReplyGenerator(worker, node, request, plan)
        pairs, exchange.finish_reason = self._truncate_reply(
            *generator.generate_reply(), request.max_tokens
        )
        groups = rewrite_reply(worker, pairs, exchange)
        input_usage = self._draw_input_usage(world.rng, input_tokens)
        reports_usage, has_reported, output_tokens = not worker.draw_fault("no_usage"), False, 0
        fault_index = world.rng.randint(0, len(groups))
        max_usage = self._compute_usage(input_usage, request.max_tokens, include_cost=True)
        budget.add_in_flight_request(worker, node, max_usage)
        worker.active_operation_count += 1
        try:
            await worker.simulate_latency(1.0)
            if reports_usage and plan.reports_usage_early:
                yield UsageChunk(replace(input_usage, output_tokens=1))
            for index, (chunks, token_count) in enumerate([*groups, ([], 0)]):
                if index == fault_index and await self._inject_stream_fault(worker, exchange):
                    return
                is_hidden = token_count > 0 and not chunks
                for _ in _draw_pings(worker, exchange, is_hidden, index == fault_index):
                    await anyio.sleep(_PING_INTERVAL)
                    yield KeepAlive()
                output_tokens += token_count
                for chunk in chunks:
                    yield chunk
                if chunks:
                    await worker.simulate_latency(0.2 if index == fault_index else None)
            usage = self._compute_usage(input_usage, output_tokens, plan.reports_cost)
            if reports_usage and plan.reports_usage_early:
                has_reported = True
                yield UsageChunk(usage)
            if worker.draw_fault("bad_tool_call"):  # vendors send it instead of a finish reason
                raise ProviderError(Fault("bad_tool_call", "A malformed call."))
            if finish_reason := exchange.finish_reason:
                generator.record_delivery(finish_reason)
                exchange.is_refused = finish_reason in ("refusal", "content_filter")
                yield Finish(finish_reason)
            for chunk in exchange.trailing_chunks:
                yield chunk
            await worker.simulate_latency(0.01)
            has_usage = reports_usage and not has_reported
            if has_usage and not await self._inject_stream_fault(worker, exchange):
                has_reported = True
                yield UsageChunk(usage)
        finally:
            worker.active_operation_count -= 1
            if not worker.alive:  # a crash does not cancel the request, so the full reply is billed
                output_tokens = sum(token_count for _, token_count in groups)
            if plan.overbilling and not has_reported:
                world.is_billing_knowable = False
            billed_usage = self._compute_usage(input_usage, output_tokens, include_cost=True)
            budget.charge_request(worker, node, attempt, billed_usage, max_usage)

    def _draw_rejection(self, worker, request, input_tokens):
        rng, plan = worker.world.rng, self._plan
        if request.max_tokens > plan.max_output_tokens:
            limit = rng.draw_optional(0.7, plan.max_output_tokens)
            return Fault("cap_too_large", "max_tokens is too large.", 400, limit=limit)
        if input_tokens + request.max_tokens > plan.context_window:
            details = {
                "limit": plan.context_window,
                "input_tokens": rng.draw_optional(0.5, input_tokens),
            }
            has_details = worker.is_fault_free or rng.draw_bool(0.7)
            return Fault(
                "context_overflow", "Input too long.", 400, **details if has_details else {}
            )
        if worker.draw_fault("rejected"):
            return Fault(rng.choice(("connection", "overloaded", "server")), "Unavailable.", 503)
        if worker.draw_fault("rate_limit"):
            return Fault("rate_limit", "Rate limited.", 429, retry_after=rng.choice((None, 2, 200)))
        if worker.draw_fault("permanent_error"):
            return Fault(
                rng.choice(("auth", "quota", "not_found", "bad_request")), "Rejected.", 400
            )
        for kind in ("state_rejected", "media_rejected"):
            if len(request.messages) > 1 and worker.draw_fault(kind):
                return Fault(kind, "Unsupported content.", 400)
        if worker.draw_fault("refused"):
            return Fault("refused", "Blocked.", 400)
        if worker.draw_fault("not_retryable"):
            kind = worker.world.secondary_rng.choice(("server", "overloaded", "rate_limit"))
            return Fault(kind, "Do not retry.", 503, is_retryable=False)
        if worker.adaptation_count < _MAX_ADAPTATIONS and worker.draw_fault("request_adapted"):
            worker.adaptation_count += 1
            return Fault("request_adapted", "Unknown field.", 400)
        if len(request.messages) > 1 and worker.draw_fault("request_too_large"):
            return Fault("request_too_large", "The body is too large.", 413)
        return None

    async def _inject_stream_fault(self, worker, exchange):
        """Return whether the stream ends early at this point. May also stall or raise."""
        if worker.draw_fault("stall"):
            exchange.has_stalled = True
            await anyio.sleep_forever()
        if worker.draw_fault("error_in_200"):
            raise ProviderError(Fault("overloaded", "Overloaded.\x00"))
        if worker.draw_fault("provider_bug"):
            raise KeyError(f"choices{worker.draw_secret_suffix()}")
        if worker.draw_fault("refused"):
            exchange.is_refused = True
            raise ProviderError(Fault("refused", "Blocked."))
        return worker.draw_fault("incomplete_stream")

    def _truncate_reply(self, chunks, finish_reason, max_tokens):
        """Return the (chunk, token count) pairs within `max_tokens`, and the finish reason.

        An integer in `chunks` is a count of hidden reasoning tokens; its chunk becomes `None`.
        """
        ignores_limit = self._plan.overbilling == "ignores_max_tokens"
        remaining_tokens, pairs = max_tokens * 10 if ignores_limit else max_tokens, []
        for chunk in chunks:
            is_hidden = isinstance(chunk, int)
            token_count = chunk if is_hidden else _count_text_tokens(chunk.text)
            if token_count > remaining_tokens:
                if not is_hidden:
                    end = list(_TOKEN_PATTERN.finditer(chunk.text))[remaining_tokens].start()
                    chunk = replace(chunk, text=chunk.text[:end])
                return [*pairs, (None if is_hidden else chunk, remaining_tokens)], "length"
            pairs.append((None if is_hidden else chunk, token_count))
            remaining_tokens -= token_count
        return pairs, finish_reason

    def _count_input_tokens(self, request):
        preamble = request.preamble
        token_count = 3 + _count_text_tokens(preamble.instructions) + 20 * len(preamble.tools)
        for message in request.messages:
            token_count += 3 + sum(map(_count_part_tokens, message.parts))
        return token_count * 8 if self._plan.overbilling == "dense_tokens" else token_count

    def _get_price(self, input_tokens):
        multiplier = 2 if input_tokens > _LONG_CONTEXT_THRESHOLD else 1
        input_price, output_price = (price * multiplier for price in self._plan.token_prices)
        return Price(
            input_price,
            output_price,
            cache_read=input_price / 10,
            cache_write=input_price * Decimal("1.25"),
        )

    def _draw_input_usage(self, rng, input_tokens):
        cache_read, cache_write = rng.choice(
            ((0, 0), (0, input_tokens), (input_tokens // 2, input_tokens // 3))
        )
        return Usage(input_tokens, cache_read_tokens=cache_read, cache_write_tokens=cache_write)

    def _compute_usage(self, input_usage, output_tokens, include_cost):
        input_tokens = input_usage.input_tokens
        cache_read, cache_write = input_usage.cache_read_tokens, input_usage.cache_write_tokens
        input_price, output_price = self._plan.token_prices
        weighted_tokens = Decimal(100 * input_tokens - 90 * cache_read + 25 * cache_write) / 100
        cost = weighted_tokens * input_price + output_tokens * output_price
        cost = cost * (2 if input_tokens > _LONG_CONTEXT_THRESHOLD else 1) / 1_000_000
        cost_usd = cost if include_cost else None
        return Usage(input_tokens, output_tokens, cache_read, cache_write, cost_usd=cost_usd)


def _draw_pings(worker, exchange, is_hidden, may_stall):
    """Return an iterable with one item for each keep-alive before the next content."""
    if may_stall and worker.draw_fault("endless_keep_alive"):
        exchange.has_stalled = True
        return count()
    return range(5 if is_hidden and worker.draw_fault("keep_alive") else 0)


@lru_cache(4096)
def _count_text_tokens(text):
    return len(_TOKEN_PATTERN.findall(text))


def _count_part_tokens(part):
    if isinstance(part, Media):
        return 85
    if isinstance(part, ToolCall):
        token_count = _count_text_tokens(part.arguments) + 6
    else:
        token_count = _count_text_tokens(part.text)
    if state := getattr(part, "state", None):
        token_count += state.data["hidden"]
    return token_count + 85 * len(getattr(part, "media", ()))
