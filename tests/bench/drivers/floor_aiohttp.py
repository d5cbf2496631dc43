"""The baseline loop on aiohttp."""

from collections.abc import AsyncIterator

import aiohttp

from tests.bench.drivers._baseline import HEADERS, build_baseline_runner
from tests.bench.spec import PromptRunner, Setup


async def build_runner(setup: Setup) -> PromptRunner:
    url = f"{setup.base_url}/chat/completions"
    session = aiohttp.ClientSession(
        headers=HEADERS,
        connector=aiohttp.TCPConnector(limit=1000),
        timeout=aiohttp.ClientTimeout(sock_connect=600, sock_read=600),
    )
    await setup.exit_stack.enter_async_context(session)

    async def post_request(body: bytes) -> AsyncIterator[bytes]:
        async with session.post(url, data=body, raise_for_status=True) as response:
            async for data in response.content.iter_any():
                yield data

    return build_baseline_runner(setup, post_request)
