"""The `Provider` contract, as checks that need no test framework.

Only an adapter's author knows its wire format, so the author supplies a `Stage`: given a `Scene`,
it opens the provider against a fake server that sends that response to each request. Each of
`CHECKS` is an async function that takes the stage, and raises `AssertionError` on a violation.
"""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field
from typing import Literal

import anyio

from agentloop.messages import Message, Text, ToolCall, ToolResult
from agentloop.provider import (
    Chunk,
    Fault,
    KeepAlive,
    ModelSettings,
    Preamble,
    Provider,
    ProviderError,
    Request,
    TextChunk,
    ToolSchema,
)
from agentloop.reply.accumulator import Accumulator

__all__ = ["CHECKS", "Scene", "Stage"]


@dataclass(kw_only=True)
class Scene:
    """The response of the fake server, and the requests that it received."""

    pieces: tuple[str, ...] = ()
    """The reply's text, with one stream event per item."""
    calls: tuple[tuple[str, str], ...] = ()
    """Each tool call's name and its arguments as JSON."""
    ending: Literal["stop", "length", "refusal", "cut", "error", "silence"] = "stop"
    """After the content, `cut` closes the stream cleanly with no finish reason, `error` sends the
    vendor's overload error, and `silence` sends only keep-alives for as long as they are read."""
    input_tokens: int = 120
    output_tokens: int = 30
    status: int = 200
    """If not 200, send the vendor's error with `message`; on 429, `Retry-After: 7`."""
    message: str = "No."
    api_key: str = "conformance-key-0123456789"
    """The API key to pass to the provider."""
    requests: list[str] = field(default_factory=list)
    """The server appends the body of each request for a reply."""


type Stage = Callable[[Scene], AbstractAsyncContextManager[Provider]]
type Check = Callable[[Stage], Awaitable[None]]

CHECKS: list[Check] = []

_TEXT_CHUNKS = ("It is ", '"5 °C"\n', "in 東京 🙂")
_CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_PREAMBLE = Preamble("the-instructions", (ToolSchema("weather", "the-description", _CITY_SCHEMA),))
_TASK = Message.user("the-task")


@dataclass
class _Outcome:
    reply: Accumulator = field(default_factory=Accumulator)
    chunks: list[Chunk] = field(default_factory=list)
    fault: Fault | None = None


def _register_check(check: Check) -> Check:
    CHECKS.append(check)
    return check


def _assert_equal(actual: object, expected: object, label: str) -> None:
    if actual != expected:
        raise AssertionError(f"{label}: expected {expected!r}, got {actual!r}")


async def _stream_request(provider: Provider, request: Request, outcome: _Outcome) -> None:
    await provider.describe(request.preamble)
    try:
        async with aclosing(provider.stream(request)) as chunks:
            async for chunk in chunks:
                outcome.chunks.append(chunk)
                outcome.reply.add_chunk(chunk)
    except ProviderError as error:
        outcome.fault = error.fault


async def _send_requests(stage: Stage, scene: Scene, *requests: Request) -> _Outcome:
    """Send `requests`, or one default request, and return the outcome of the last."""
    async with stage(scene) as provider:
        for request in requests or [Request(_PREAMBLE, (_TASK,), 999)]:
            await _stream_request(provider, request, outcome := _Outcome())
    _assert_equal(
        len(scene.requests), len(requests) or 1, "request count (only the kernel retries)"
    )
    return outcome


@_register_check
async def check_text_streaming_and_usage(stage: Stage) -> None:
    outcome = await _send_requests(stage, Scene(pieces=_TEXT_CHUNKS))
    pieces = tuple(c.text for c in outcome.chunks if isinstance(c, TextChunk) and c.text)
    usage = outcome.reply.usage
    _assert_equal((outcome.fault, outcome.reply.finish), (None, "stop"), "fault and finish reason")
    _assert_equal(pieces, _TEXT_CHUNKS, "text chunks")
    _assert_equal(usage and (usage.input_tokens, usage.output_tokens), (120, 30), "usage")


@_register_check
async def check_parallel_tool_calls(stage: Stage) -> None:
    calls = (("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}'), ("weather", "{}"))
    outcome = await _send_requests(stage, Scene(calls=calls))
    actual = [
        (c.name, json.loads(c.arguments or "{}")) for c in outcome.reply.build_message().calls
    ]
    _assert_equal((outcome.fault, outcome.reply.finish), (None, "stop"), "fault and finish reason")
    _assert_equal(
        actual, [(name, json.loads(arguments)) for name, arguments in calls], "tool calls"
    )


@_register_check
async def check_abnormal_finish_reasons(stage: Stage) -> None:
    length_limited = await _send_requests(stage, Scene(pieces=_TEXT_CHUNKS, ending="length"))
    _assert_equal(length_limited.reply.finish, "length", "finish reason at max_tokens")
    refusal_finish = (
        await _send_requests(stage, Scene(pieces=_TEXT_CHUNKS, ending="refusal"))
    ).reply.finish
    _assert_equal(
        refusal_finish in ("refusal", "content_filter"),
        True,
        f"whether {refusal_finish!r} is a refusal",
    )
    truncated = await _send_requests(stage, Scene(pieces=_TEXT_CHUNKS, ending="cut"))
    _assert_equal(truncated.reply.finish, None, "finish reason of a truncated stream")


@_register_check
async def check_mid_stream_error(stage: Stage) -> None:
    fault = (await _send_requests(stage, Scene(pieces=_TEXT_CHUNKS, ending="error"))).fault
    is_retryable = fault and fault.kind in ("overloaded", "server") and fault.billable
    _assert_equal(is_retryable, True, f"whether {fault} is billable and will be retried")


@_register_check
async def check_error_status_classification(stage: Stage) -> None:
    kinds = {400: "bad_request", 401: "auth", 404: "not_found", 429: "rate_limit", 500: "server"}
    for status, kind in kinds.items():
        fault = (await _send_requests(stage, Scene(status=status))).fault
        actual = fault and (fault.kind, fault.status, fault.billable, fault.retry_after)
        _assert_equal(
            actual, (kind, status, False, 7 if status == 429 else None), f"status {status}"
        )


@_register_check
async def check_api_key_redaction(stage: Stage) -> None:
    scene = Scene(status=401)
    scene.message = f"The key {scene.api_key} is wrong."
    fault = (await _send_requests(stage, scene)).fault
    async with stage(scene) as provider:
        visible_text = (
            f"{fault!r} {provider!r} {provider.name} {await provider.describe(_PREAMBLE)!r}"
        )
    _assert_equal(scene.api_key in visible_text, False, "whether the key is in a fault or a repr")


@_register_check
async def check_keep_alives_and_cancellation(stage: Stage) -> None:
    async with stage(Scene(pieces=_TEXT_CHUNKS, ending="silence")) as provider:
        with anyio.move_on_after(0.3) as scope:
            await _stream_request(
                provider, Request(_PREAMBLE, (_TASK,), 999), outcome := _Outcome()
            )
    _assert_equal(scope.cancelled_caught, True, "whether the provider was still waiting")
    chunk_count = sum(not isinstance(chunk, KeepAlive) for chunk in outcome.chunks)
    _assert_equal(chunk_count < 10, True, f"whether {chunk_count} chunks are under 10")
    _assert_equal(
        outcome.reply.build_message().text, "".join(_TEXT_CHUNKS), "text before the stall"
    )


@_register_check
async def check_early_stream_close(stage: Stage) -> None:
    request = Request(_PREAMBLE, (_TASK,), 999)
    async with stage(Scene(pieces=_TEXT_CHUNKS, ending="silence")) as provider:
        with anyio.move_on_after(5) as scope:
            async with aclosing(provider.stream(request)) as chunks:
                await anext(chunks)
    _assert_equal(scope.cancelled_caught, False, "whether closing the stream hung")


@_register_check
async def check_request_history_and_max_tokens(stage: Stage) -> None:
    call = ToolCall("a call/from:elsewhere" * 4, "weather", '{"city": "the-argument"}')
    messages = (
        Message("assistant", (Text("the-reply"), call)),
        Message("tool", (ToolResult(call.id, call.name, "the-result"),)),
        Message.user("the-notice"),
    )
    first = Request(_PREAMBLE, (_TASK,), 7771)
    second = Request(_PREAMBLE, (_TASK, *messages), 7772, memo=first.memo)
    await _send_requests(stage, scene := Scene(pieces=_TEXT_CHUNKS), first, second)
    body = scene.requests[1]
    markers = ["the-task", "the-reply", "the-argument", "the-result", "the-notice"]
    for marker in (*markers, "the-instructions", "the-description"):
        _assert_equal(body.count(marker), 1, f"occurrences of {marker!r} in the body")
    _assert_equal(sorted(markers, key=body.index), markers, "the order of the history")
    _assert_equal(
        ("7771" in body, "7772" in body), (False, True), "whether each max_tokens was sent"
    )


@_register_check
async def check_extra_body_cannot_override_max_tokens(stage: Stage) -> None:
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    preamble = Preamble(settings=ModelSettings(extra_body=dict.fromkeys(names, 99_991)))
    await _send_requests(
        stage, scene := Scene(pieces=_TEXT_CHUNKS), Request(preamble, (_TASK,), 7771)
    )
    [body] = scene.requests
    _assert_equal(
        ("7771" in body, "99991" in body), (True, False), "whether each max_tokens was sent"
    )
