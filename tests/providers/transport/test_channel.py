"""`DirectChannel` and `ClientChannel` send the same request."""

import pytest

from agentloop.providers import connect
from tests.providers.support import run_attempt
from tests.providers.transport.loopback_server import serve_loopback


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("transport", ["httpx", "aiohttp"])
async def test_url_credentials_are_sent_as_basic_auth(transport, monkeypatch):
    async def send_request():
        url = server.url.replace("//", "//ann:p%40ss@")
        async with connect("openai-chat:m", base_url=url, transport=transport) as provider:
            assert (await run_attempt(provider)).finish == "stop"

    with serve_loopback() as server, serve_loopback() as proxy:
        await send_request()
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        await send_request()
    for [(_, _, headers)] in (server.requests, proxy.requests):
        assert headers["authorization"] == "Basic YW5uOnBAc3M="
        assert headers["host"] == f"127.0.0.1:{server.server_port}"
        assert headers["transfer-encoding"] is None
