"""A provider that returns scripted replies."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import anyio
from anyio.lowlevel import checkpoint

from agentloop.errors import MisuseError
from agentloop.messages import Opaque, Part, ToolCall
from agentloop.provider import (
    CallChunk,
    Chunk,
    Fault,
    Finish,
    FinishReason,
    ModelInfo,
    Preamble,
    Provider,
    ProviderError,
    ReasoningChunk,
    Request,
    TextChunk,
    UsageChunk,
)
from agentloop.testing.verification import CheckedOnExit, ScriptError
from agentloop.util.serialization import dump_canonical_json
from agentloop.util.validation import check_type
from agentloop.values.usage import Price, Usage


def call(name: str, arguments: Mapping[str, Any] | str = "{}", /, *, id: str = "") -> ToolCall:
    """Create a tool call for a script. A str `arguments` is sent unchanged, even if malformed."""
    check_type("The tool's name", name, str)
    return ToolCall(
        id, name, arguments if isinstance(arguments, str) else dump_canonical_json(arguments)
    )


@dataclass(frozen=True, slots=True)
class Reply:
    text: str | Sequence[str] = ""
    """A list is streamed as one chunk per item."""
    calls: Sequence[ToolCall] = ()
    _: KW_ONLY
    reasoning: str = ""
    state: Opaque | None = None
    """Opaque state on the reasoning."""
    finish: FinishReason | None = "stop"
    """`None` truncates the stream."""
    fault: Fault | None = None
    """Raised after the content, as an error inside a stream."""
    usage: Usage | Literal["counted"] | None = "counted"
    """By default one token per four characters; `None` reports no usage."""
    delay: float = 0.0
    """Seconds before each text chunk and before the finish. `math.inf` stalls."""


type Turn = Reply | Fault | str | ToolCall | Sequence[ToolCall]
"""A bare `Fault` rejects the request; text and calls are shorthand for a `Reply`."""


class ScriptedProvider(Provider, CheckedOnExit):
    """Answers each request with the next step, which may be a function of the request.

    A budget's sample request consumes no step. If `script` is a function, it answers every request.
    As a context manager, the provider fails on exit if steps are unused. Other keyword arguments
    are fields of `ModelInfo`.
    """

    def __init__(
        self,
        script: Iterable[Turn | Callable[[Request], Turn]] | Callable[[Request], Turn],
        *,
        name: str = "scripted:model",
        price: Price | None = None,
        counts_tokens: bool = False,
        **info: Any,
    ) -> None:
        if isinstance(script, str):
            raise MisuseError(f"A script is a list of steps; write [{script!r}].")
        self.name = name
        self.requests: list[Request] = []
        self._responder = script if callable(script) else None
        self._steps = deque(() if callable(script) else script)
        self._counts_tokens = counts_tokens
        info.setdefault("issuer", name)
        self._info = ModelInfo(price=None if price is None else lambda _: price, **info)

    def assert_done(self) -> None:
        if self._steps:
            raise AssertionError(f"{len(self._steps)} scripted steps were never requested.")

    async def describe(self, preamble: Preamble) -> ModelInfo:
        return self._info

    async def count_tokens(self, request: Request) -> int | None:
        return count_input_tokens(request) if self._counts_tokens else None

    async def stream(self, request: Request) -> AsyncGenerator[Chunk]:
        self.requests.append(request)
        reply = self._get_next_reply(request)
        await checkpoint()
        if reply.reasoning or reply.state:
            yield ReasoningChunk(reply.reasoning, state=reply.state)
        text_chunks = [reply.text] if isinstance(reply.text, str) else reply.text
        for text_chunk in filter(None, text_chunks):
            await anyio.sleep(reply.delay)
            yield TextChunk(text_chunk)
        for slot, tool_call in enumerate(separate_calls(reply.calls)):
            yield CallChunk(
                tool_call.arguments, slot, tool_call.state, tool_call.id, tool_call.name
            )
        await anyio.sleep(reply.delay)
        if reply.fault is not None:
            raise ProviderError(reply.fault)
        if reply.finish is None:
            return
        yield Finish(reply.finish)
        if reply.usage == "counted":
            output_texts = [
                reply.reasoning,
                *text_chunks,
                *(c.name + c.arguments for c in reply.calls),
            ]
            output_tokens = min(len("".join(output_texts)) // 4 + 1, request.max_tokens)
            yield UsageChunk(Usage(count_input_tokens(request), output_tokens))
        elif reply.usage is not None:
            yield UsageChunk(reply.usage)

    def _get_next_reply(self, request: Request) -> Reply:
        if self._responder is None and request.is_sample:
            return Reply("OK")
        if self._responder is None and not self._steps:
            raise ScriptError(f"The script has no step for request {len(self.requests)}.")
        step = self._responder or self._steps.popleft()
        match turn := step(request) if callable(step) else step:
            case Reply():
                return turn
            case Fault():
                return Reply(fault=replace(turn, billable=False))
            case str():
                return Reply(turn)
            case ToolCall():
                return Reply(calls=[turn])
            case [*calls] if all(isinstance(tool_call, ToolCall) for tool_call in calls):
                return Reply(calls=calls)
        raise ScriptError(
            f"Step {len(self.requests)} must be text, calls, a Reply or a Fault, not {turn!r}."
        )


def separate_calls[T: Part](parts: Iterable[T]) -> Iterator[T]:
    """Change the id of each call that the kernel would merge into an earlier one.

    That is a call with a repeated id, or with neither an id nor a name.
    """
    used_ids: set[str] = set()
    for index, part in enumerate(parts):
        if isinstance(part, ToolCall):
            call_id = "" if part.id in used_ids else part.id
            if not (call_id or part.name):
                call_id = f"unnamed_{index}"
            used_ids.add(call_id)
            part = replace(part, id=call_id)
        yield part


def count_input_tokens(request: Request) -> int:
    """Count one token per four characters, plus four tokens per message."""
    preamble = request.preamble
    char_count = len(preamble.instructions)
    char_count += sum(
        len(schema.name + schema.description + dump_canonical_json(schema.parameters))
        for schema in preamble.tools
    )
    for message in request.messages:
        char_count += 16 + len(message.text)
        char_count += sum(
            len(tool_call.name) + len(tool_call.arguments) for tool_call in message.calls
        )
        char_count += sum(len(result.text) for result in message.results)
    return char_count // 4
