"""One streaming POST over httpx, with a choice of pool or transport.

Variants:
- "": one pool with the OpenAI SDK's limits (1000 connections, 100 keep-alive connections).
- "keepall": one pool with 1000 keep-alive connections.
- "sharded": pools of 8 connections, created on demand.
- "aiohttp": the httpx-aiohttp transport.
"""

from collections.abc import AsyncIterator
from typing import Any

import httpx
lazy from httpx_aiohttp import AiohttpTransport

from tests.bench.drivers._baseline import HEADERS, PostFunction
from tests.bench.spec import Setup

CONNECTIONS_PER_SHARD = 8


def create_post_function(setup: Setup) -> PostFunction:
    url = httpx.URL(f"{setup.base_url}/chat/completions")
    ssl_context = httpx.create_ssl_context()
    if setup.variant == "sharded":
        max_connections = max_keepalive = CONNECTIONS_PER_SHARD
    else:
        max_connections, max_keepalive = 1000, 1000 if setup.variant else 100
    limits = httpx.Limits(max_connections=max_connections, max_keepalive_connections=max_keepalive)

    def create_client() -> Any:
        if setup.variant == "aiohttp":
            transport = AiohttpTransport(verify=ssl_context, limits=limits)
        elif setup.variant in ("", "keepall", "sharded"):
            transport = httpx.AsyncHTTPTransport(verify=ssl_context, limits=limits)
        else:
            raise ValueError(f"unknown variant {setup.variant!r}")
        client = httpx.AsyncClient(transport=transport, headers=HEADERS, timeout=600)
        setup.exit_stack.push_async_callback(client.aclose)
        return client

    available_clients: list[Any] = []  # a client appears once per idle connection

    async def post_request(body: bytes) -> AsyncIterator[bytes]:
        if not available_clients:
            available_clients.extend([create_client()] * limits.max_connections)
        client = available_clients.pop()
        try:
            async with client.stream("POST", url, content=body) as response:
                response.raise_for_status()
                async for data in response.aiter_bytes():
                    yield data
        finally:
            available_clients.append(client)

    return post_request
