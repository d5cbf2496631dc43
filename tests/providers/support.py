"""Helpers that call a provider directly, without the loop."""

import json
from contextlib import aclosing
from dataclasses import dataclass

import httpx
import pytest

from agentloop.messages import Message
from agentloop.provider import Fault, ModelSettings, Preamble, ProviderError, Request
from agentloop.providers import connect
from agentloop.reply.accumulator import Accumulator
from agentloop.values.usage import Usage
from tests.conftest import WIRE_DIRECTORY

requires_corpus = pytest.mark.skipif(
    not WIRE_DIRECTORY.is_dir(), reason="the recorded traffic is missing"
)

VENDORS = {
    "openai-chat": "openai-chat",
    "openai-responses": "openai",
    "anthropic": "anthropic",
    "gemini": "gemini",
}

ERROR_EVENTS = {
    "openai-chat": {"error": {"code": 502, "message": "The upstream is overloaded."}},
    "openai-responses": {"type": "error", "code": "server_is_overloaded", "message": "Later."},
    "anthropic": {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    "gemini": {"error": {"code": 503, "message": "The model is overloaded."}},
}


def drop_final_events(protocol, events):
    """Return a strict server's `events` without those that finish the reply."""
    return list(events)[: -{"openai-chat": 3, "anthropic": 2}.get(protocol, 1)]


@dataclass
class AttemptOutcome:
    message: Message
    finish: str | None
    usage: Usage | None
    fault: Fault | None


def build_request(*messages, max_tokens=100, allow_tools=True, **preamble):
    history = messages or (Message.user("Hello"),)
    return Request(Preamble(**preamble), history, max_tokens, allow_tools)


async def run_attempt(provider, request=None):
    accumulator, fault = Accumulator(), None
    try:
        async with aclosing(provider.stream(request or build_request())) as chunks:
            async for chunk in chunks:
                accumulator.add_chunk(chunk)
    except ProviderError as error:
        fault = error.fault
    return AttemptOutcome(accumulator.build_message(), accumulator.finish, accumulator.usage, fault)


def connect_mock(model, handler, **options):
    """Return a provider whose HTTP requests `handler` answers."""
    client = httpx.AsyncClient(transport=httpx.MockTransport(handler))
    options = {"api_key": "sk-test-0123456789", **options}
    return connect(model, http_client=client, **options)


def build_stream_handler(*blocks):
    """Return a request handler that streams `blocks`, one per read."""

    async def iter_blocks():
        for block in blocks:
            yield block

    return lambda request: httpx.Response(200, content=iter_blocks())


def encode_sse(*events):
    return b"".join(
        b"data: %b\n\n" % (event if isinstance(event, bytes) else json.dumps(event).encode())
        for event in events
    )


async def capture_request(model, request, **options):
    """Return the HTTP request that the provider for `model` sends for `request`."""
    requests = []
    await run_attempt(
        connect_mock(
            model,
            lambda http_request: requests.append(http_request) or httpx.Response(200),
            **options,
        ),
        request,
    )
    return requests[-1]


async def capture_request_body(model, request, **options):
    return json.loads((await capture_request(model, request, **options)).content)


def describe_model(model, tools=(), settings=None, **options):
    provider = connect_mock(model, lambda _: httpx.Response(404), **options)
    return provider.describe(Preamble(tools=tools, settings=settings or ModelSettings()))
