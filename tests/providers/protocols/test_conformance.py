"""The published conformance suite passes on each adapter, and fails on broken ones."""

from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import httpx
import pytest

from agentloop.provider import Finish, ProviderError, TextChunk
from agentloop.testing import virtual_time
from agentloop.testing.provider_conformance import CHECKS
from agentloop.values.usage import Usage
from tests.providers.strict_protocols import DIALECTS
from tests.providers.strict_server import PROTOCOLS, Reply
from tests.providers.support import ERROR_EVENTS, VENDORS, connect_mock, drop_final_events


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return virtual_time(request.param)


class FragmentedText(str):
    """Text that the strict dialects stream as the given fragments."""

    def __new__(cls, fragments):
        text = super().__new__(cls, "".join(fragments))
        text.fragments = fragments
        return text


def create_stage(protocol):
    async def iter_frames(scene):
        dialect = DIALECTS[protocol]()
        finish = scene.ending if scene.ending in ("length", "refusal") else "stop"
        reply = Reply(FragmentedText(scene.pieces), list(scene.calls), finish=finish)
        events = list(
            dialect.iter_events(reply, Usage(scene.input_tokens, scene.output_tokens), "0")
        )
        for event in events if finish == scene.ending else drop_final_events(protocol, events):
            yield dialect.encode_event(event)
        if scene.ending == "error":
            yield dialect.encode_event(ERROR_EVENTS[protocol])
        while scene.ending == "silence":
            await anyio.sleep(0.01)
            yield (
                dialect.encode_event({"type": "ping"}) if protocol == "anthropic" else b": wait\n\n"
            )

    @asynccontextmanager
    async def open_provider(scene):
        def handle_request(request):
            scene.requests.append(request.content.decode())
            if scene.status == 200:
                return httpx.Response(200, content=iter_frames(scene))
            headers = {"retry-after": "7"} if scene.status == 429 else {}
            error = DIALECTS[protocol]().build_error(scene.message)
            return httpx.Response(scene.status, json=error, headers=headers)

        async with connect_mock(
            f"{VENDORS[protocol]}:m", handle_request, api_key=scene.api_key
        ) as provider:
            yield provider

    return open_provider


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_adapter_passes_conformance_check(protocol, check):
    await check(create_stage(protocol))


async def stream_with_forced_finish(stream, request):
    async for chunk in stream(request):
        yield chunk
    yield Finish()


async def stream_with_retry(stream, request):
    try:
        chunks = [chunk async for chunk in stream(request)]
    except ProviderError:
        chunks = [chunk async for chunk in stream(request)]
    for chunk in chunks:
        yield chunk


async def stream_ignoring_max_tokens(stream, request):
    for chunk in [chunk async for chunk in stream(replace(request, max_tokens=4096))]:
        yield chunk


async def stream_with_buffering(stream, request):
    chunks = [chunk async for chunk in stream(request)]
    yield TextChunk("".join(chunk.text for chunk in chunks if isinstance(chunk, TextChunk)))
    yield Finish()


@pytest.mark.parametrize(
    ("broken_stream", "check_name"),
    [
        (stream_with_forced_finish, "check_abnormal_finish_reasons"),
        (stream_with_retry, "check_error_status_classification"),
        (stream_ignoring_max_tokens, "check_request_history_and_max_tokens"),
        (stream_with_buffering, "check_text_streaming_and_usage"),
        (stream_with_buffering, "check_keep_alives_and_cancellation"),
    ],
)
async def test_broken_adapter_fails_conformance_check(broken_stream, check_name):
    @asynccontextmanager
    async def open_provider(scene):
        async with create_stage("openai-chat")(scene) as provider:
            original_stream = provider.stream
            provider.stream = lambda request: broken_stream(original_stream, request)
            yield provider

    [check] = [check for check in CHECKS if check.__name__ == check_name]
    with pytest.raises(AssertionError):
        await check(open_provider)
