"""The aiohttp transport, with sockets that a child process can detach."""

from typing import Any

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport, HttpxAiohttpClient

from agentloop.providers.transport.forks import create_tracked_socket


def create_transport(limits: httpx.Limits, **options: Any) -> AiohttpTransport:
    def create_session() -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=limits.keepalive_expiry, socket_factory=create_tracked_socket
        )
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    transport = AiohttpTransport(limits=limits, **options)
    transport.client = (
        create_session  # As an argument, it would make the transport ignore `verify`.
    )
    return transport


class TrackedClient(HttpxAiohttpClient):
    """A client that selects among transports from `create_transport`, by the proxy variables."""

    def _init_transport(self, *_: Any, **options: Any) -> httpx.AsyncBaseTransport:
        return create_transport(**options)

    def _init_proxy_transport(
        self, proxy: httpx.Proxy, *_: Any, **options: Any
    ) -> httpx.AsyncBaseTransport:
        return create_transport(proxy=proxy, **options)
