"""The HTTP client for one server: authentication, connections and error translation."""

import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast

import anyio
import httpx
import sniffio
lazy from aiohttp import ClientError

from agentloop.errors import MisuseError
from agentloop.provider import Fault, ProviderError
from agentloop.providers.faults import classify, parse_body
from agentloop.providers.transport.channel import Channel, ClientChannel, get_client_library
from agentloop.providers.transport.credentials import (
    ApiKey,
    Credentials,
    SecretHeaders,
    clear_chain_locals,
    is_secret_name,
)
from agentloop.providers.transport.event_loops import get_event_loop_pools
from agentloop.util.sanitization import sanitize_text

__all__ = ["ApiKey", "HttpClient", "ResponseBody", "format_exception", "is_secret_name"]

MAX_MESSAGE_CHARS = 1000
MAX_BODY_BYTES = 256 << 10
# Timeouts are in seconds.
OPTIONAL_REQUEST_TIMEOUT = 10
ERROR_BODY_TIMEOUT = 2
DRAIN_TIMEOUT = 0.25

_UNSENT_REQUEST_ERRORS = ("ConnectError", "ConnectTimeout", "ProxyError", "PoolTimeout")
# httpx-aiohttp reports these as connection errors, although the server may have read the request.
_AIOHTTP_DISCONNECT_ERRORS = (
    "ServerDisconnectedError",
    "ClientOSError",
    "ClientConnectionResetError",
)
_DEFAULT_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "agentloop",
}

# The attempts of one model call run in one task, so each concurrent run has its own retry.
_client_retrying_auth: ContextVar[HttpClient | None] = ContextVar("retrying_auth", default=None)


class ResponseBody:
    """A streamed response body."""

    def __init__(self, response: httpx.Response) -> None:
        self.response = response
        self.is_complete = False
        """Set by the consumer after the final event, so that the connection can be reused."""
        headers = {name.lower(): value for name, value in response.headers.raw}
        self.is_reusable = headers.get(b"server") != b"llama.cpp"
        """llama.cpp closes the connection after a stream, despite its keep-alive header."""
        can_read_raw = not response.is_stream_consumed and b"content-encoding" not in headers
        # The raw stream skips two generators and two buffers for each block.
        source = (
            cast(httpx.AsyncByteStream, response.stream) if can_read_raw else response.aiter_bytes()
        )
        self.blocks = aiter(source)

    async def read_prefix(self) -> bytes:
        content = bytearray()
        async for block in self.blocks:
            content += block
            if len(content) > MAX_BODY_BYTES:
                break
        return bytes(content[:MAX_BODY_BYTES])

    async def aclose(self) -> None:
        """Drain and close the response.

        Draining allows connection reuse. If the drain times out, the cancellation finalizes httpx's
        async generators.
        """
        drain_timeout = DRAIN_TIMEOUT if self.is_complete and self.is_reusable else 0
        if not drain_timeout:
            await self._close_response()
        try:
            with anyio.move_on_after(drain_timeout), suppress(Exception):
                await self.read_prefix()
        finally:
            await self._close_response()

    async def _close_response(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.response.aclose()


class HttpClient:
    def __init__(
        self,
        base_url: httpx.URL,
        key: ApiKey | None,
        key_header: str,
        headers: Mapping[str, str],
        client: httpx.AsyncClient | None,
        transport: str,
    ) -> None:
        self.base_url = base_url.copy_with(userinfo=b"")
        self.origin = f"{base_url.scheme}://{base_url.netloc.decode()}"
        self._credentials = Credentials(base_url, key, key_header, headers)
        self._default_headers = _DEFAULT_HEADERS.copy()
        self._custom_channel = client and ClientChannel(client)
        if client:
            self._credentials.record_secrets(client.headers)
        self._transport = transport
        self._library = get_client_library(client) or httpx
        self.network_errors: tuple[type[Exception], ...] = (self._library.RequestError, OSError)
        """The exception types that the transport raises on a network failure."""
        if transport == "aiohttp":
            self.network_errors += (ClientError,)

    def add_default_headers(self, headers: Mapping[str, str]) -> None:
        self._default_headers = {**headers, **self._default_headers}

    def open_scope(self) -> None:
        """Count one `async with` block. An event loop uses a private pool while it has one open."""
        get_event_loop_pools().open_scope(self)

    async def close_scope(self) -> None:
        await get_event_loop_pools().close_scope(self)

    def build_url(self, path: str, **query: str) -> httpx.URL:
        """Return the URL of `path` on this server, preserving the query of `base_url`."""
        url = self.base_url.copy_with(path=path)
        return url.copy_merge_params(query) if query else url

    def register_headers(self, parameter: str, headers: Mapping[str, str]) -> dict[str, str]:
        """Validate and normalize `headers`, and record their secret values for redaction."""
        headers = SecretHeaders(headers)
        return self._credentials.register_headers(parameter, headers)

    def get_secrets(self) -> list[str]:
        return self._credentials.secrets

    def redact_fault(self, fault: Fault) -> Fault:
        message = self._credentials.redact_text(fault.message)
        return replace(fault, message=sanitize_text(" ".join(message.split())[:MAX_MESSAGE_CHARS]))

    def check_backend(self) -> None:
        if self._transport == "aiohttp" and sniffio.current_async_library() != "asyncio":
            raise MisuseError('transport="aiohttp" requires asyncio; omit it to run on trio.')

    @asynccontextmanager
    async def open_response(
        self,
        url: httpx.URL,
        content: bytes | None,
        headers: Mapping[str, str],
        *,
        is_optional: bool = False,
    ) -> AsyncIterator[ResponseBody]:
        """POST `content`, or GET if it is empty, and yield the body of a successful response.

        A request with `is_optional` does not use up the model call's retry after a 401.
        """
        headers = SecretHeaders(self._default_headers | self._credentials.headers | dict(headers))
        can_retry_auth = self._credentials.has_token_function
        if can_retry_auth:
            if not is_optional and _client_retrying_auth.get() is self:
                _client_retrying_auth.set(None)
                can_retry_auth = False
            headers = SecretHeaders(await self._credentials.fetch_auth_header() | headers)
        pools = get_event_loop_pools()
        pool = pools.get_pool(self, self.origin, self._transport)
        channel = self._custom_channel or pool.acquire_channel()
        try:
            body = ResponseBody(await self._send_request(channel, url, content or b"", headers))
            if not body.is_reusable:
                self._default_headers["connection"] = "close"
            try:
                if not body.response.is_success:
                    fault = await self._classify_error_response(body)
                    if can_retry_auth and (fault.kind, fault.status) == ("auth", 401):
                        fault = replace(fault, kind="request_adapted")
                        if not is_optional:
                            _client_retrying_auth.set(self)
                    raise ProviderError(fault)
                yield body
            finally:
                await body.aclose()
        finally:
            pool.release_channel(channel)
            await pools.close_unused_pool(self)

    async def _send_request(
        self, channel: Channel, url: httpx.URL, content: bytes, headers: dict[str, str]
    ) -> httpx.Response:
        outer_error = sys.exception()
        try:
            return await channel.send_request("POST" if content else "GET", url, content, headers)
        except self.network_errors as error:
            was_disconnected = type(error.__cause__).__name__ in _AIOHTTP_DISCONNECT_ERRORS
            unsent_errors = tuple(getattr(self._library, name) for name in _UNSENT_REQUEST_ERRORS)
            billable = was_disconnected or not isinstance(error, unsent_errors)
            message = f"No response from {self.origin}: {format_exception(error)}"
        except BaseException as error:  # The frames of the HTTP libraries contain the headers.
            clear_chain_locals(error, outer_error)
            raise
        raise ProviderError(Fault("connection", message, billable=billable))

    async def fetch_json(
        self, url: httpx.URL, content: bytes | None, headers: Mapping[str, str]
    ) -> Any:
        """Return the parsed response to an optional request, or `None` on an error or a timeout."""
        with anyio.move_on_after(OPTIONAL_REQUEST_TIMEOUT), suppress(*self.network_errors):
            for _ in range(2):
                try:
                    async with self.open_response(url, content, headers, is_optional=True) as body:
                        return parse_body(await body.read_prefix())
                except ProviderError as error:
                    if error.fault.kind != "request_adapted":
                        break
        return None

    async def _classify_error_response(self, body: ResponseBody) -> Fault:
        response, content = body.response, b""
        status = response.status_code
        if status < 400:
            location = response.headers.get("location", "").partition("?")[0]
            message = (
                f"A redirect to {location!r} is not followed; set base_url to it if it is correct."
            )
            return Fault("bad_response", message, status, billable=False)
        with (
            anyio.move_on_after(ERROR_BODY_TIMEOUT),
            suppress(self._library.StreamError, *self.network_errors),
        ):
            content = await body.read_prefix()
        fault = classify(parse_body(content) or response.reason_phrase, status, response.headers)
        return replace(fault, message=self._credentials.redact_text(fault.message))


def format_exception(error: Exception) -> str:
    """Format `error` with the first message in its cause chain: on trio its own is often empty."""
    cause: BaseException | None = error
    while cause is not None and not str(cause):
        cause = cause.__cause__ or cause.__context__
    return f"{type(error).__name__}: {cause}" if cause else type(error).__name__
