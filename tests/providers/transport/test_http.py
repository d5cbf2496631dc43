"""Tests over loopback sockets, with the httpx and aiohttp transports."""

import asyncio
import gc
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import aclosing
from functools import cache
from gzip import compress

import anyio
import httpx
import httpx2
import pytest
import respx
import truststore

from agentloop.errors import MisuseError
from agentloop.provider import Preamble, ProviderError
from agentloop.providers import connect
from agentloop.providers.transport import tls
from agentloop.providers.transport.http import HttpClient
from tests.providers.support import build_request, connect_mock, run_attempt
from tests.providers.transport.loopback_server import (
    FINAL_EVENTS,
    TEXT_EVENT,
    send_text_reply,
    serve_loopback,
)


@pytest.fixture
def anyio_backend(backend_and_transport):
    return backend_and_transport[0]


async def test_sequential_requests_reuse_one_connection(connect_chat):
    with serve_loopback() as server:
        async with connect_chat(server.url) as provider:
            texts = [(await run_attempt(provider)).message.text for _ in range(5)]
    assert (texts, server.connection_count) == (["Hi"] * 5, 1)


async def test_concurrent_requests_do_not_wait_for_connections(connect_chat):
    barrier, finishes = threading.Barrier(120, timeout=20), []

    async def record_finish(provider):
        finishes.append((await run_attempt(provider)).finish)

    with serve_loopback(lambda handler: (barrier.wait(), send_text_reply(handler))) as server:
        async with connect_chat(server.url) as provider, anyio.create_task_group() as group:
            for _ in range(120):
                group.start_soon(record_finish, provider)
    assert finishes == ["stop"] * 120


def test_provider_without_context_manager_works_in_successive_event_loops(
    connect_chat, backend_and_transport
):
    async def run_two_attempts():
        return [(await run_attempt(provider)).finish for _ in range(2)]

    with serve_loopback() as server:
        provider = connect_chat(server.url)
        finishes = [anyio.run(run_two_attempts, backend=backend_and_transport[0]) for _ in range(2)]
    assert (finishes, server.connection_count) == ([["stop", "stop"]] * 2, 2)
    provider = None
    gc.collect()  # An unclosed socket raises a ResourceWarning here, which fails the test.


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_closing_stream_early_disconnects(connect_chat, is_cancelled):
    with serve_loopback(
        lambda handler: (
            handler.start_response(),
            handler.write_chunks(TEXT_EVENT),
            handler.wait_for_disconnect(),
        )
    ) as server:
        async with connect_chat(server.url) as provider:
            with anyio.CancelScope() as scope:
                async with aclosing(provider.stream(build_request())) as chunks:
                    async for _ in chunks:
                        if not is_cancelled:
                            break
                        scope.cancel()
            assert await anyio.to_thread.run_sync(server.disconnected.wait, 5)


async def test_body_left_open_after_final_event_does_not_block(connect_chat):
    with serve_loopback(
        lambda handler: (
            handler.start_response(),
            handler.write_chunks(TEXT_EVENT, FINAL_EVENTS),
            handler.wait_for_disconnect(),
        )
    ) as server:
        with anyio.fail_after(5):
            assert (await run_attempt(connect_chat(server.url))).finish == "stop"


async def test_dropped_connection_is_fault_unless_reply_is_complete(connect_chat):
    def drop_connection(handler):
        handler.start_response()
        handler.write_chunks(bodies.pop())
        handler.close_connection = True

    bodies = [TEXT_EVENT + FINAL_EVENTS.partition(b"data: [DONE]")[0], TEXT_EVENT]
    with serve_loopback(drop_connection) as server:
        truncated, complete = [await run_attempt(connect_chat(server.url)) for _ in range(2)]
    assert (truncated.fault.kind, truncated.fault.billable) == ("cut", True)
    assert (complete.fault, complete.finish) == (None, "stop")


async def test_connection_fault_is_billable_only_if_request_was_sent(connect_chat):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        refused = (
            await run_attempt(
                connect_chat(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
            )
        ).fault
    with serve_loopback(lambda handler: setattr(handler, "close_connection", True)) as server:
        dropped = (await run_attempt(connect_chat(server.url))).fault
    assert (refused.kind, refused.billable) == ("connection", False)
    assert (dropped.kind, dropped.billable, len(server.requests)) == ("connection", True, 1)


async def test_non_http_response_is_connection_fault(connect_chat):
    with serve_loopback(
        lambda handler: handler.wfile.write(b"-ERR unknown command\r\n\r\n")
    ) as server:
        assert (await run_attempt(connect_chat(server.url))).fault.kind == "connection"


async def test_gzip_stream_is_decoded(connect_chat):
    def send_reply(handler):
        handler.start_response(content_encoding="gzip")
        handler.write_chunks(compress(TEXT_EVENT + FINAL_EVENTS), b"")

    with serve_loopback(send_reply) as server:
        assert (await run_attempt(connect_chat(server.url))).message.text == "Hi"


async def test_redirect_is_not_followed(connect_chat):
    def send_redirect(handler):
        handler.start_response(307, location=redirect_target.url)
        handler.write_chunks(b"")

    with serve_loopback() as redirect_target, serve_loopback(send_redirect) as server:
        async with httpx.AsyncClient(follow_redirects=True) as client:
            custom_client_provider = connect(
                "anthropic:m", base_url=server.url, api_key="k1", http_client=client
            )
            faults = [
                (await run_attempt(provider)).fault
                for provider in (connect_chat(server.url, api_key="k1"), custom_client_provider)
            ]
    assert [(fault.kind, redirect_target.url in fault.message) for fault in faults] == [
        ("bad_response", True)
    ] * 2
    assert redirect_target.requests == []


async def test_connections_to_llama_cpp_are_not_reused(connect_chat):
    with serve_loopback(lambda handler: send_text_reply(handler, server="llama.cpp")) as server:
        async with connect_chat(server.url) as provider:
            for _ in range(3):
                await run_attempt(provider)
    assert [headers["connection"] for _, _, headers in server.requests] == [None, "close", "close"]


async def test_proxy_variables_are_applied(connect_chat, monkeypatch):
    with serve_loopback() as proxy, serve_loopback() as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        async with connect_chat(server.url) as provider:
            await run_attempt(provider)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        async with connect_chat(server.url) as provider:
            await run_attempt(provider)
    assert [path for _, path, _ in proxy.requests] == [f"{server.url}/chat/completions"]
    assert len(server.requests) == 1


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture
def ssl_context(certificate_directory, monkeypatch):
    """The server's context. The client's starts without variables or a cached context."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setattr(tls, "_create_ssl_context", cache(tls._create_ssl_context.__wrapped__))
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(
        certificate_directory / "cert.pem", certificate_directory / "key.pem"
    )
    return ssl_context


async def test_system_store_is_trusted_unless_variable_replaces_it(
    connect_chat, certificate_directory, ssl_context, monkeypatch, tmp_path
):
    monkeypatch.setattr(tls, "_NATIVE_STORE_PLATFORMS", ())
    monkeypatch.setattr(tls, "_SYSTEM_BUNDLE_PATHS", [certificate_directory / "cert.pem"])
    finishes = []
    with serve_loopback(ssl_context=ssl_context) as server:
        for ca_directory in ("", tmp_path):
            monkeypatch.setenv("SSL_CERT_DIR", str(ca_directory))
            async with connect_chat(server.url) as provider:
                finishes.append((await run_attempt(provider)).finish)
    assert finishes == ["stop", None]


async def test_native_store_rejects_unknown_certificate(connect_chat, ssl_context, monkeypatch):
    monkeypatch.setattr(tls, "_NATIVE_STORE_PLATFORMS", (sys.platform,))
    with serve_loopback(ssl_context=ssl_context) as server:
        fault = (await run_attempt(connect_chat(server.url))).fault
    assert type(tls.get_ssl_context(is_https=True)) is truststore.SSLContext
    assert (fault.kind, "certificate" in fault.message, server.requests) == ("connection", True, [])


async def test_certificate_is_verified_against_ssl_cert_file(
    connect_chat, certificate_directory, ssl_context, monkeypatch
):
    outcomes = []
    with serve_loopback(ssl_context=ssl_context) as server:
        for ca_file in (
            "",
            certificate_directory / "cert.pem",
            certificate_directory / "missing.pem",
        ):
            monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
            async with connect_chat(server.url) as provider:
                outcomes.append(await run_attempt(provider))
    untrusted, trusted, missing = outcomes
    assert ("CERTIFICATE_VERIFY_FAILED" in untrusted.fault.message, untrusted.fault.billable) == (
        True,
        False,
    )
    assert trusted.finish == "stop"
    assert "SSL_CERT_FILE" in missing.fault.message


def test_respx_intercepts_the_built_in_client():
    with respx.mock(base_url="http://model.test") as mock:
        mock.post("/v1/chat/completions").respond(content=TEXT_EVENT + FINAL_EVENTS)
        provider = connect("openai-chat:m", base_url="http://model.test/v1")
        assert asyncio.run(run_attempt(provider)).message.text == "Hi"


def test_custom_client_keeps_headers_stays_open_and_has_no_read_timeout():
    async def run_one_attempt():
        async with connect("groq:m", api_key="k1", http_client=client) as provider:
            await run_attempt(provider)

    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(200))
    client = httpx.AsyncClient(transport=transport, headers={"x-team": "blue"}, timeout=1)
    asyncio.run(run_one_attempt())
    assert (requests[0].headers["x-team"], client.is_closed) == ("blue", False)
    assert requests[0].extensions["timeout"]["read"] is None


def test_aiohttp_on_trio_raises_misuse_error():
    provider = connect("llamacpp:m", transport="aiohttp", context_window=999)
    with pytest.raises(MisuseError, match="requires asyncio"):
        anyio.run(provider.describe, Preamble(), backend="trio")


def test_token_function_is_called_per_request_and_its_error_is_auth_fault():
    tokens = ["token-two-2222", "token-one-1111\n"]

    async def get_token():
        return tokens.pop()

    def echo_tokens(request):
        auth_headers.append(request.headers["authorization"])
        return httpx.Response(401, text=" ".join(auth_headers))

    auth_headers = []
    provider = connect_mock("anthropic:m", echo_tokens, api_key=get_token)
    faults = [asyncio.run(run_attempt(provider)).fault for _ in range(3)]
    assert auth_headers == ["Bearer token-one-1111", "Bearer token-two-2222"]
    assert faults[1].message == "Bearer *** Bearer ***"
    assert (faults[2].kind, faults[2].billable) == ("auth", False)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_httpx2_client_streams_and_its_errors_are_faults(backend):
    def send_reply(handler):
        if len(server.requests) == 1:
            return send_text_reply(handler)
        handler.start_response(200 if len(server.requests) == 3 else 429)
        handler.write_chunks(TEXT_EVENT)
        handler.close_connection = True
        return None

    async def raise_for_status(response):
        response.raise_for_status()

    async def read_body(client, url):
        http = HttpClient(url, None, "authorization", {}, client, "httpx")
        try:
            async with http.open_response(url, b"{}", {}) as body:
                return await body.read_prefix()
        except ProviderError as error:
            return error.fault.kind, error.fault.billable
        except http.network_errors:
            return "network error"

    async def read_bodies(urls):
        async with httpx2.AsyncClient(event_hooks={"response": [raise_for_status]}) as client:
            return [await read_body(client, httpx.URL(url)) for url in urls]

    with serve_loopback(send_reply) as server, socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        urls = [*[server.url] * 3, f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"]
        outcomes = anyio.run(read_bodies, urls, backend=backend)
    assert outcomes == [
        TEXT_EVENT + FINAL_EVENTS,
        ("rate_limit", False),
        "network error",
        ("connection", False),
    ]


@pytest.mark.parametrize(("statuses", "expected"), [([401, 200], {}), ([401, 401], None)])
def test_optional_request_retries_401_once(statuses, expected):
    responses = [httpx.Response(status, json={}) for status in statuses]
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: responses.pop(0)))
    url = httpx.URL("http://model.test")
    http = HttpClient(url, lambda: "token", "authorization", {}, client, "httpx")
    assert (asyncio.run(http.fetch_json(url, None, {})), responses) == (expected, [])
