"""One provider in several threads, event loops and processes."""

import asyncio
import gc
import os
import socket
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anyio
import httpx
import pytest

from agentloop import ModelSettings
from agentloop.providers import connect
from agentloop.providers.transport import forks
from tests.providers.support import build_request, encode_sse, run_attempt
from tests.providers.transport.loopback_server import FINAL_EVENTS, serve_loopback

for_each_transport = pytest.mark.parametrize("transport", ["httpx", "aiohttp"])


def send_echo(handler):
    handler.start_response()
    event = encode_sse({"choices": [{"delta": {"content": handler.headers["x-text"]}}]})
    handler.write_chunks(event, FINAL_EVENTS, b"")


async def request_echo(provider, text="Hi"):
    request = build_request(settings=ModelSettings(extra_headers={"x-text": text}))
    outcome = await run_attempt(provider, request)
    return outcome.fault or outcome.message.text


@pytest.fixture
def server():
    with serve_loopback(send_echo) as server:
        server.closed_connections = threading.Semaphore(0)
        server.shutdown_request = lambda connection: (
            connection.close(),
            server.closed_connections.release(),
        )
        yield server


def test_threads_have_their_own_connections(server, connect_chat, backend_and_transport):
    async def request_echoes(index):
        async with provider if index % 2 else nullcontext():
            return [await request_echo(provider, f"{index}.{step}") for step in range(3)]

    def run_thread(index):
        backend = backend_and_transport[0] if index < 4 else "asyncio"
        return anyio.run(request_echoes, index, backend=backend)

    provider, barrier = connect_chat(server.url), threading.Barrier(6, timeout=20)
    server.send_reply = lambda handler: (barrier.wait(), send_echo(handler))
    with ThreadPoolExecutor(6) as executor:
        texts = list(executor.map(run_thread, range(6)))
    assert texts == [[f"{index}.{step}" for step in range(3)] for index in range(6)]
    assert server.connection_count == 6
    assert all(server.closed_connections.acquire(timeout=5) for _ in range(6))


def test_block_exit_leaves_request_of_another_task_running(
    server, connect_chat, backend_and_transport
):
    async def record_echo():
        texts.append(await request_echo(provider))

    async def exit_during_request():
        async with anyio.create_task_group() as task_group:
            async with provider:
                task_group.start_soon(record_echo)
                await anyio.to_thread.run_sync(barrier.wait)
            await anyio.to_thread.run_sync(barrier.wait)
        return await anyio.to_thread.run_sync(server.closed_connections.acquire, True, 5)

    provider, barrier, texts = connect_chat(server.url), threading.Barrier(2, timeout=20), []
    server.send_reply = lambda handler: (barrier.wait(), barrier.wait(), send_echo(handler))
    is_closed = anyio.run(exit_during_request, backend=backend_and_transport[0])
    assert (texts, is_closed) == (["Hi"], True)


@for_each_transport
@pytest.mark.parametrize("is_entered", [False, True])
def test_closing_event_loop_closes_its_connections(server, transport, is_entered):
    provider = connect("openai-chat:m", base_url=server.url, transport=transport)
    loop = asyncio.new_event_loop()
    if is_entered:
        loop.run_until_complete(provider.__aenter__())
    assert loop.run_until_complete(request_echo(provider)) == "Hi"
    loop.close()
    assert server.closed_connections.acquire(timeout=5)
    asyncio.run(provider.__aexit__(None, None, None))


@for_each_transport
@pytest.mark.parametrize("ending", ["unreferenced", "pending_task", "nested"])
def test_connections_of_abandoned_event_loop_are_collected(server, transport, ending):
    async def close_loop(loop):
        loop.close()

    provider = connect("openai-chat:m", base_url=server.url, transport=transport)
    loop, steps = asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda *_: None)
    assert loop.run_until_complete(request_echo(provider)) == "Hi"
    loop.call_soon(steps.append, "resumed")
    with warnings.catch_warnings(action="ignore"):
        if ending == "pending_task":
            loop.create_task(asyncio.sleep(0))
            loop.close()
        elif ending == "nested":
            asyncio.run(close_loop(loop))
        reference = weakref.ref(loop)
        del loop
        gc.collect()
        gc.collect()  # aiohttp's finalizers keep the loop alive during the first collection.
    assert (reference(), steps) == (None, [])
    assert server.closed_connections.acquire(timeout=5)


def run_in_child(function):
    """Return the `str` of what `function` returns in a forked process."""
    read_descriptor, write_descriptor = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if not process_id:
        try:
            os.write(write_descriptor, str(function()).encode())
        finally:
            os._exit(0)
    os.close(write_descriptor)
    os.waitpid(process_id, 0)
    with open(read_descriptor) as pipe:
        return pipe.read()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available")
@pytest.mark.parametrize("client", ["httpx", "aiohttp", "aiohttp-proxy", "custom"])
@pytest.mark.parametrize("is_same_loop", [False, True])
def test_child_process_does_not_use_or_close_connection_of_parent(
    server, client, is_same_loop, monkeypatch
):
    async def request_echo_and_exit():
        with anyio.fail_after(10):
            text = await request_echo(provider, "child")
        await provider.__aexit__(None, None, None)
        gc.collect(1)
        return text

    if client.endswith("proxy"):
        monkeypatch.setenv("HTTP_PROXY", server.url)
    http_client = httpx.AsyncClient() if client == "custom" else None
    transport = "aiohttp" if client.startswith("aiohttp") else "httpx"
    provider = connect(
        "openai-chat:m", base_url=server.url, transport=transport, http_client=http_client
    )
    with asyncio.Runner() as runner:
        runner.run(provider.__aenter__())
        texts = [runner.run(request_echo(provider, "before"))]
        run = runner.run if is_same_loop else asyncio.run
        texts.append(run_in_child(lambda: run(request_echo_and_exit())))
        texts.append(runner.run(asyncio.wait_for(request_echo(provider, "after"), 10)))
        if http_client:
            runner.run(http_client.aclose())
    before, child, after = [address for address, _, _ in server.requests]
    assert texts == ["before", "child", "after"]
    assert before == after != child


@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available")
def test_detached_socket_does_not_keep_connection_open(server, monkeypatch):
    monkeypatch.setattr(forks, "_connections", weakref.WeakSet())
    sockets = [forks.create_tracked_socket((socket.AF_INET, socket.SOCK_STREAM)) for _ in range(2)]
    sockets[0].close()
    with sockets[1] as connected_socket:
        connected_socket.connect(server.server_address)
        forks.detach_connections()
        assert server.closed_connections.acquire(timeout=5)
