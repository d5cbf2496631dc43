"""Channels, which send a request through an httpx client or directly through a transport."""

import sys
from types import ModuleType

import httpx

from agentloop.providers.transport.forks import track_response

# No read timeout: the kernel enforces `stall_timeout`, and distinguishes content from keep-alives.
_EXTENSIONS = {"timeout": httpx.Timeout(None, connect=10).as_dict()}


def get_client_library(client: object) -> ModuleType | None:
    """Return httpx or httpx2 if `client` is its `AsyncClient`, without importing httpx2."""
    for library in (httpx, sys.modules.get("httpx2")):
        if library and isinstance(client, library.AsyncClient):
            return library
    return None


class ClientChannel:
    """Sends through a client, which adds its headers, cookies, auth, hooks and proxy selection."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._library = get_client_library(client) or httpx
        self.aclose = client.aclose

    async def send_request(
        self, method: str, url: httpx.URL, content: bytes, headers: dict[str, str]
    ) -> httpx.Response:
        target = url if self._library is httpx else str(url)  # Each has its own `URL` class.
        request = self._client.build_request(
            method, target, content=content, headers=headers, extensions=_EXTENSIONS
        )
        try:
            response = await self._client.send(request, stream=True, follow_redirects=False)
        except self._library.HTTPStatusError as error:  # raised by a hook
            response = error.response
        return track_response(response)


class DirectChannel:
    """Sends directly through a transport, avoiding the overhead of a client."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport
        self.aclose = transport.aclose

    async def send_request(
        self, method: str, url: httpx.URL, content: bytes, headers: dict[str, str]
    ) -> httpx.Response:
        headers = {"host": url.netloc.decode(), **headers}
        if content:
            headers["content-length"] = str(len(content))
        stream = httpx.ByteStream(content)  # With `content=`, httpx builds the headers three times.
        request = httpx.Request(method, url, headers=headers, stream=stream, extensions=_EXTENSIONS)
        request.read()  # Buffer the body, so that aiohttp does not send it in chunks.
        return track_response(await self._transport.handle_async_request(request))


type Channel = ClientChannel | DirectChannel
