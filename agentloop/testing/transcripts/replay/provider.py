"""A provider that returns the recorded answers of one node."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from math import inf

from anyio.lowlevel import checkpoint

from agentloop.messages import Reasoning, Text, ToolCall
from agentloop.provider import (
    CallChunk,
    Chunk,
    Finish,
    ModelInfo,
    Preamble,
    Provider,
    ProviderError,
    ReasoningChunk,
    Request,
    TextChunk,
    UsageChunk,
)
from agentloop.testing.fakes.provider import separate_calls
from agentloop.testing.transcripts.recording import get_provider_secrets
from agentloop.testing.transcripts.replay.cursor import ReplayCursor
from agentloop.testing.transcripts.replay.scheduler import ReplayScheduler
from agentloop.testing.transcripts.steps import Answer


class ReplayProvider(Provider):
    def __init__(
        self,
        cursor: ReplayCursor,
        scheduler: ReplayScheduler,
        load_full_results: Callable[[], Awaitable[None]],
        original: Provider | None,
    ) -> None:
        """`original` is the provider that the spec names, if any. It receives no request."""
        self.name = original.name if original else cursor.get_model_name()
        self._cursor, self._scheduler, self._original = cursor, scheduler, original
        self._load_full_results = load_full_results

    def get_secrets(self) -> Iterable[str]:
        return get_provider_secrets(self._original)

    async def describe(self, preamble: Preamble) -> ModelInfo:
        facts = self._cursor.get_model_facts(self.name)
        price = facts.price
        return ModelInfo(
            issuer=facts.issuer,
            context_window=facts.context_window,
            max_output_tokens=facts.max_output_tokens,
            price=None if price is None else lambda _: price,
            max_input_tokens=facts.max_input_tokens,
            edits_context=facts.edits_context,
            reasons=facts.reasons,
            hides_reasoning=facts.hides_reasoning,
        )

    async def count_tokens(self, request: Request) -> int | None:
        return self._cursor.take_token_count()

    async def stream(self, request: Request) -> AsyncGenerator[Chunk]:
        await self._load_full_results()
        answer = self._cursor.take_answer(request.preamble)
        await checkpoint()
        await self._scheduler.wait_for_turn(answer.order)
        for chunk in _iter_chunks(answer):
            yield chunk
        if answer.fault is not None:
            was_not_retried = answer.fault.kind == "rate_limit" and not answer.waited
            raise ProviderError(replace(answer.fault, retry_after=inf if was_not_retried else None))


def _iter_chunks(answer: Answer) -> Iterator[Chunk]:
    for slot, part in enumerate(separate_calls(answer.parts)):
        match part:
            case Text():
                yield TextChunk(part.text, slot, part.state)
            case Reasoning():
                yield ReasoningChunk(part.text, slot, part.state)
            case ToolCall():
                yield CallChunk(part.arguments, slot, part.state, part.id, part.name)
    if answer.finish is not None:
        yield Finish(answer.finish)
    if answer.usage is not None:
        yield UsageChunk(answer.usage, is_context_edited=answer.context_edited)
