"""A size-limited GET request that validates each IP address before connecting to it."""

import gzip
import io
import ssl
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_address

import httpx
from anyio import CancelScope, to_thread

from agentloop.nodes.tool_context import ToolError
from agentloop.tools.fetch.addresses import is_public, unwrap_ipv4
from agentloop.tools.secret_boundaries import SECRET_MARGIN, SecretBoundaries
from agentloop.values.capability import Capability

MAX_REDIRECTS = 10

_HEADERS = {"User-Agent": "agentloop", "Accept": "*/*", "Accept-Encoding": "gzip"}
_TIMEOUT = {"connect": 10.0}  # seconds, after which the host's next address is tried


@dataclass(frozen=True, slots=True)
class Download:
    url: httpx.URL
    response: httpx.Response
    body: bytes
    exceeded_limit: int | None
    """`max_bytes`, if `body` is truncated."""


@dataclass(frozen=True, slots=True)
class Downloader:
    private_networks: Sequence[IPv4Network | IPv6Network]
    max_bytes: int
    resolver: Callable[[str], Awaitable[Sequence[str]]]
    transport: httpx.AsyncBaseTransport | None

    async def download_url(self, url_text: str, capability: Capability) -> Download:
        try:
            url = httpx.URL(url_text.strip())
            for _ in range(MAX_REDIRECTS + 1):
                async with AsyncExitStack() as exit_stack:
                    addresses = await self._resolve_permitted_addresses(url, capability)
                    response = await self._send_request(url, addresses, exit_stack)
                    if not response.has_redirect_location:
                        body = await _read_body(response, self.max_bytes + SECRET_MARGIN)
                        end = SecretBoundaries().find_start(body, self.max_bytes)
                        exceeded_limit = self.max_bytes if len(body) > self.max_bytes else None
                        return Download(url, response, body[:end], exceeded_limit)
                url = url.join(response.headers["location"])
        except (httpx.InvalidURL, ValueError) as error:
            raise ToolError(f"The URL or a redirect target is invalid: {error}") from None
        except (httpx.HTTPError, OSError) as error:
            raise ToolError(f"Could not fetch {url}: {_get_error_message(error)}") from None
        raise ToolError(f"Exceeded the limit of {MAX_REDIRECTS} redirects.")

    async def _resolve_permitted_addresses(
        self, url: httpx.URL, capability: Capability
    ) -> Sequence[str]:
        """Return the host's IP addresses. Raise `ToolError` unless all of them are permitted."""
        if url.scheme not in ("http", "https") or not url.host:
            raise ToolError(f"{str(url)!r} is not a URL that starts with http:// or https://.")
        if url.userinfo or not 0 <= (url.port or 0) < 65536:
            raise ToolError("A URL cannot contain a user name, a password or a port over 65535.")
        # Check before the DNS lookup, since the host name alone can exfiltrate data.
        host = url.raw_host.decode()
        if not (capability.allows_host(host) or capability.allows_host(url.host)):
            raise ToolError(f"{url.host} is not among this agent's permitted hosts.")
        try:
            addresses: Sequence[str] = [str(ip_address(host))]
        except ValueError:
            addresses = await self.resolver(host)
        for address in map(unwrap_ipv4, map(ip_address, addresses)):
            if not (
                is_public(address) or any(address in network for network in self.private_networks)
            ):
                raise ToolError(f"{url.host} has a private or reserved address, which is refused.")
        return addresses

    async def _send_request(
        self, url: httpx.URL, addresses: Sequence[str], exit_stack: AsyncExitStack
    ) -> httpx.Response:
        # A shared pool would reuse a connection that was verified for one host name for any other
        # name at that address. Using no `AsyncClient` disables proxies, cookies and .netrc.
        transport = self.transport or await exit_stack.enter_async_context(
            httpx.AsyncHTTPTransport(verify=await to_thread.run_sync(_get_tls_context))
        )
        connect_error: Exception = OSError("the host name resolved to no address")
        for address in addresses:
            request = httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers={"Host": url.netloc.decode(), **_HEADERS},
                extensions={"sni_hostname": url.raw_host.decode(), "timeout": _TIMEOUT},
            )
            try:
                response = await transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                connect_error = error
            else:
                return await exit_stack.enter_async_context(aclosing(response))
        raise connect_error


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    """Return the body, stopping past `max_bytes`. httpx's decoder has no size limit."""
    encoding = response.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "x-gzip"):
        raise ToolError(f"The server sent {encoding!r} data, although gzip was requested.")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    # Compressed data can be slightly larger than the original.
    limit = max_bytes + (0 if encoding == "identity" else 1 << 16)
    body = bytearray()
    with CancelScope() as read_scope:
        async for chunk in response.stream:
            body += chunk
            if len(body) > limit:
                read_scope.cancel()  # a `break` would leave httpx's nested generators open
    if encoding == "identity":
        return bytes(body)
    try:
        return await to_thread.run_sync(gzip.GzipFile(fileobj=io.BytesIO(body)).read, max_bytes + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ToolError(f"The server sent corrupt gzip data: {error}.") from None


def _get_error_message(error: BaseException) -> str:
    while not str(error) and (cause := error.__cause__ or error.__context__):
        error = cause
    return str(error) or type(error).__name__


@cache
def _get_tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
