"""Secrets are listed for redaction, and are absent from the locals of a traceback."""

import asyncio
from traceback import TracebackException

import anyio
import httpx
import pytest

from agentloop import MisuseError, ModelSettings
from agentloop.provider import ProviderError
from agentloop.providers import connect
from tests.providers.support import build_request, connect_mock, run_attempt
from tests.providers.transport.loopback_server import serve_loopback

KEY, HEADER, EXTRA_HEADER = "sk-hidden-key-71c2", "hidden-header-90ab", "hidden-extra-33de"


def find_secrets_in_locals(error):
    text = "".join(TracebackException.from_exception(error, capture_locals=True).format())
    assert "self = " in text
    return [secret for secret in (KEY, HEADER, EXTRA_HEADER) if secret in text]


async def read_stream(provider, suffix=""):
    settings = ModelSettings(extra_headers={"x-token": EXTRA_HEADER + suffix})
    return [chunk async for chunk in provider.stream(build_request(settings=settings))]


@pytest.mark.parametrize("transport", ["httpx", "aiohttp"])
@pytest.mark.parametrize("is_function", [False, True])
def test_cancelled_request_has_no_secret_in_locals(transport, is_function):
    async def time_out_request(provider):
        async with asyncio.timeout(None) as timeout:
            loop = asyncio.get_running_loop()
            server.send_reply = lambda handler: (
                loop.call_soon_threadsafe(timeout.reschedule, 0),
                handler.wait_for_disconnect(),
            )
            await read_stream(provider)

    with serve_loopback() as server, pytest.raises(TimeoutError) as raised:
        provider = connect(
            "openai-chat:m",
            base_url=server.url,
            api_key=(lambda: KEY) if is_function else KEY,
            headers={"x-auth": HEADER},
            transport=transport,
        )
        asyncio.run(time_out_request(provider))
    assert find_secrets_in_locals(raised.value) == []


def raise_runtime_error(request):
    headers = dict(request.headers)
    raise RuntimeError(len(headers))


@pytest.mark.parametrize(
    ("handler", "suffix", "error_type"),
    [
        (raise_runtime_error, "", RuntimeError),
        (lambda request: httpx.Response(401, text=str(dict(request.headers))), "", ProviderError),
        (raise_runtime_error, "\n", MisuseError),
    ],
)
def test_failed_request_has_no_secret_in_locals(handler, suffix, error_type):
    provider = connect_mock("openai-chat:m", handler, api_key=KEY, headers={"x-auth": HEADER})
    with pytest.raises(error_type) as raised:
        anyio.run(read_stream, provider, suffix)
    assert find_secrets_in_locals(raised.value) == []


def test_secrets_include_client_headers_and_recent_tokens():
    tokens = (f"token-{number:02}" for number in range(20))
    client = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: httpx.Response(500)), headers={"x-auth": HEADER}
    )
    provider = connect("openai-chat:m", api_key=lambda: next(tokens), http_client=client)
    for _ in range(20):
        anyio.run(run_attempt, provider)
    assert provider.get_secrets() == [HEADER, *(f"token-{number:02}" for number in range(4, 20))]
