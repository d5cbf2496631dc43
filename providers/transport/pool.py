"""Connection pools in which a request never waits for or searches for a connection."""

import os
from collections.abc import Callable
from urllib.request import getproxies

import anyio
import httpx

from agentloop.provider import Fault, ProviderError
from agentloop.providers.transport.channel import Channel, ClientChannel, DirectChannel
from agentloop.providers.transport.tls import get_ssl_context
lazy from agentloop.providers.transport.aiohttp_transport import TrackedClient, create_transport

_inherited_channels: list[set[Channel]] = []
"""The parent process's channels. They stay referenced, because a finalizer would close them."""


class ChannelPool:
    """A pool of channels with one connection each, as httpcore scans all of its own per request.

    aiohttp has no such cost, so with that transport all requests share one channel.
    """

    def __init__(self, is_https: bool, transport: str) -> None:
        self._is_https = is_https
        self._transport = transport
        self._has_proxy = False
        self._channels: set[Channel] = set()
        self._idle_channels: list[Channel] = []
        self._process_id = os.getpid()
        self.request_count = 0
        """The number of requests that hold a channel."""

    def acquire_channel(self) -> Channel:
        """Return a channel for one request, preferring the most recently released one."""
        self._discard_inherited_channels()
        channel = self._select_channel()
        self.request_count += 1
        return channel

    def _select_channel(self) -> Channel:
        if self._idle_channels:
            return self._idle_channels.pop()
        if self._channels and self._transport == "aiohttp":
            return next(iter(self._channels))
        try:
            self._channels.add(channel := self._create_channel())
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise _build_environment_error(error) from None
        return channel

    def release_channel(self, channel: Channel) -> None:
        if channel in self._channels:
            self._idle_channels.append(channel)
            self.request_count -= 1

    def _discard_inherited_channels(self) -> None:
        if self._process_id != os.getpid():
            _inherited_channels.append(self._channels)
            self._channels, self._idle_channels = set(), []
            self._process_id, self.request_count = os.getpid(), 0

    def _create_channel(self) -> Channel:
        # Local servers close an idle connection after 5 s, and hosted APIs after 60 s or more.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=30 if self._is_https else 4)
        ssl_context = get_ssl_context(self._is_https)
        client_class, transport_class = _get_httpx_classes(self._transport)
        if not self._channels:
            self._has_proxy = not getproxies().keys().isdisjoint(("http", "https", "all"))
        if self._has_proxy:  # Only a client selects the proxy for a URL and applies NO_PROXY.
            return ClientChannel(client_class(verify=ssl_context, limits=limits))
        return DirectChannel(transport_class(verify=ssl_context, limits=limits))

    async def aclose(self) -> None:
        self._discard_inherited_channels()
        channels, self._channels, self._idle_channels = self._channels, set(), []
        with anyio.CancelScope(shield=True):
            for channel in channels:
                await channel.aclose()


def _get_httpx_classes(
    transport: str,
) -> tuple[type[httpx.AsyncClient], Callable[..., httpx.AsyncBaseTransport]]:
    if transport == "httpx":
        return httpx.AsyncClient, httpx.AsyncHTTPTransport
    return TrackedClient, create_transport


def _build_environment_error(error: Exception) -> ProviderError:
    error_type = type(error).__name__  # The error's message could contain the proxy password.
    message = (
        f"Check SSL_CERT_FILE, SSL_CERT_DIR and the *_PROXY variables: httpx raised {error_type}."
    )
    return ProviderError(Fault("bad_request", message, billable=False))
