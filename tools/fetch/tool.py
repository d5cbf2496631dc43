"""The definition of the `fetch` tool."""

from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network
from socket import SOCK_STREAM
from typing import Any

import anyio
lazy import httpx

from agentloop.errors import MisuseError
from agentloop.messages import Media
from agentloop.nodes.spec import Tool
from agentloop.nodes.tool_context import ToolContext
from agentloop.nodes.tool_decorator import tool
from agentloop.tools.validation import check_byte_count
from agentloop.util.validation import check_strings
lazy from agentloop.tools.fetch.download import Downloader
lazy from agentloop.tools.fetch.rendering import render_download


async def _resolve_host(host: str) -> list[str]:
    return [
        str(address_info[4][0])
        for address_info in await anyio.getaddrinfo(host, None, type=SOCK_STREAM)
    ]


def fetch_tool(
    *,
    allow_private: bool | Sequence[str] = False,
    max_bytes: int = 5 << 20,
    timeout: float | None = 30.0,
    resolver: Callable[[str], Awaitable[Sequence[str]]] = _resolve_host,
    transport: httpx.AsyncBaseTransport | None = None,
) -> Tool:
    """Return the `fetch` tool, which GETs a public URL within the run's permitted hosts.

    `allow_private` lists the non-public networks that it may access, such as `["10.2.0.0/16"]`;
    `True` allows all. A `transport` receives requests whose URL has the validated IP address.
    """
    check_byte_count("max_bytes", max_bytes)
    downloader = Downloader(_parse_networks(allow_private), max_bytes, resolver, transport)

    @tool(name="fetch", read_only=True, confined=True, timeout=timeout, builtin=True)
    async def fetch_url(ctx: ToolContext[Any], url: str, raw: bool = False) -> str | Media:
        """Get a web page, a text document, an image or a PDF.

        Args:
            url: Must start with http:// or https://.
            raw: Return a page's HTML instead of its text.
        """
        download = await downloader.download_url(url, ctx.capability)
        return await anyio.to_thread.run_sync(
            render_download, download, raw, abandon_on_cancel=True
        )

    return fetch_url


def _parse_networks(allow_private: bool | Sequence[str]) -> list[IPv4Network | IPv6Network]:
    if isinstance(allow_private, bool):
        allow_private = ["0.0.0.0/0", "::/0"] if allow_private else []
    networks = check_strings("allow_private", allow_private)
    try:
        return [ip_network(network) for network in networks]
    except ValueError as error:
        raise MisuseError(f"allow_private takes networks such as 10.0.0.0/8: {error}.") from None
