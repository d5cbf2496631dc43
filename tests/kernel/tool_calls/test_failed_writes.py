"""A write that raises after its effect is not repeated under a new idempotency key."""

import asyncio
import errno
import itertools
import socket
import struct
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import aiohttp
import httpx
import httpx2
import openai
import psycopg
import pytest
import requests
from urllib3.exceptions import MaxRetryError, ResponseError

from agentloop import NodeSpec, ToolContext, ToolError, tool
from agentloop.testing import call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_statuses, run_script
from tests.kernel.tool_calls.support import make_child_spec, make_delegate_call


@contextmanager
def serve_failure(failure):
    """Yield the URL of a loopback server that reads a request and then fails as named."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        if failure == "refused":
            yield url
            return
        listener.listen()
        is_done = threading.Event()

        def handle_connection():
            with suppress(OSError), listener.accept()[0] as connection:
                connection.recv(65536)
                if failure == "timeout":
                    is_done.wait(10)
                elif failure == "reset":
                    connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                elif failure == "partial":
                    connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nab")

        thread = threading.Thread(target=handle_connection)
        thread.start()
        try:
            yield url
        finally:
            is_done.set()
            thread.join()


async def post_with_aiohttp(url, timeout):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
        await (await session.post(url)).read()


async def post_with_async_httpx(url, timeout):
    async with httpx.AsyncClient(timeout=timeout, verify=False) as client:
        await client.post(url)


def post_with_urllib(url, timeout):
    with urllib.request.urlopen(url, b"", timeout) as response:
        response.read()


def post_with_openai(url, timeout):
    with openai.OpenAI(base_url=url, api_key="unused", timeout=timeout, max_retries=0) as client:
        client.files.delete("a")


CLIENTS = {
    "httpx": lambda url, timeout: httpx.post(url, timeout=timeout, verify=False),
    "httpx2": lambda url, timeout: httpx2.post(url, timeout=timeout, verify=False),
    "async httpx": lambda *arguments: asyncio.run(post_with_async_httpx(*arguments)),
    "aiohttp": lambda *arguments: asyncio.run(post_with_aiohttp(*arguments)),
    "requests": lambda url, timeout: requests.post(url, timeout=timeout),
    "urllib": post_with_urllib,
    "openai": post_with_openai,
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("failure", ["timeout", "closed", "reset", "partial", "refused"])
async def test_real_client_error_is_unknown_unless_it_never_connected(
    client, failure, anyio_backend
):
    @tool
    def pay() -> None:
        with serve_failure(failure) as url:
            CLIENTS[client](url, 0.2 if failure == "timeout" else 10)

    result = (await run_script([call("pay"), "Done."], tools=[pay])).result
    assert get_statuses(result) == ["error" if failure == "refused" else "unknown"]


def chain_errors(*errors, link="__context__"):
    """Link `errors`, outermost first."""
    for outer, inner in itertools.pairwise(errors):
        setattr(outer, link, inner)
    return errors[0]


def build_status_error(status):
    return httpx.HTTPStatusError("Failed.", request=None, response=httpx.Response(status))


class RpcError(Exception):
    """The interface of gRPC's errors."""

    def code(self):
        return type("StatusCode", (), {"name": self.args[0]})

    def details(self):
        return self.args[1]


class ClientError(Exception):
    """The interface of botocore's errors."""

    def __init__(self, status):
        self.response = {"ResponseMetadata": {"HTTPStatusCode": status}}


def capture_connect_timeout():
    """A listener that accepts nothing lets connections time out once its queue is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as stack:
        with pytest.raises(TimeoutError) as raised:
            for _ in range(500):
                stack.enter_context(socket.create_connection(listener.getsockname(), 0.02))
        return raised.value


class OperationalError(Exception):
    """As in MySQL drivers, the first argument is the error code."""


def build_error_with_unrelated_cause():
    error = chain_errors(RuntimeError(), TimeoutError())
    error.__cause__ = KeyError()
    return error


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (chain_errors(RuntimeError(), KeyError(), httpx.ReadTimeout("")), "unknown"),
        (chain_errors(ToolError("Try later."), TimeoutError(), link="__cause__"), "unknown"),
        (chain_errors(ToolError("Not sent.", unknown=False), TimeoutError()), "error"),
        (chain_errors(httpx.ConnectTimeout(""), TimeoutError()), "error"),
        (chain_errors(httpx.ConnectError(""), ConnectionRefusedError(), TimeoutError()), "unknown"),
        (chain_errors(httpx.ReadTimeout(""), httpx.ConnectError("")), "unknown"),
        (
            chain_errors(RuntimeError(), ExceptionGroup("", [KeyError(), BrokenPipeError()])),
            "unknown",
        ),
        (chain_errors(requests.ConnectionError(), OSError(errno.EHOSTUNREACH, "")), "error"),
        (build_error_with_unrelated_cause(), "unknown"),
        (ExceptionGroup("", [chain_errors(KeyError(), ExceptionGroup("", [OSError()]))]), "error"),
        (httpx.PoolTimeout(""), "error"),
        (subprocess.TimeoutExpired("deploy", 1), "unknown"),
        (build_status_error(504), "unknown"),
        (ClientError(504), "unknown"),
        (ClientError(403), "error"),
        (MaxRetryError(None, "/", ResponseError("too many 504 error responses")), "unknown"),
        (chain_errors(urllib.error.URLError("timed out"), capture_connect_timeout()), "error"),
        (build_status_error(400), "error"),
        (
            psycopg.OperationalError("consuming input failed: server closed the connection"),
            "unknown",
        ),
        (psycopg.OperationalError("connection failed: Connection refused"), "error"),
        (psycopg.errors.DeadlockDetected(), "error"),
        (OperationalError(2013, "Lost connection"), "unknown"),
        (OperationalError("database is locked"), "error"),
        (RpcError("DEADLINE_EXCEEDED", None), "unknown"),
        (RpcError("UNAVAILABLE", "failed to connect to all addresses"), "error"),
        (ValueError("timeout must be positive"), "error"),
    ],
)
async def test_cause_chain_decides_between_unknown_and_error(error, expected_status):
    tools = [fake_tool("write", error), fake_tool("read", error, read_only=True)]
    result = (await run_script([[call("write"), call("read")], "Done."], tools=tools)).result
    assert get_statuses(result) == [expected_status, "error"]


def make_payment_tool(*outcomes):
    """Return a tool that raises or returns each of `outcomes` in turn, and its keys."""
    keys = []

    @tool
    async def pay(cents: int, context: ToolContext[None]) -> str:
        keys.append(context.idempotency_key)
        if isinstance(outcome := outcomes[len(keys) - 1], Exception):
            raise outcome
        return outcome

    return pay, keys


def number_keys(keys):
    return [list(dict.fromkeys(keys)).index(key) for key in keys]


@pytest.mark.parametrize(
    ("outcomes", "amounts", "expected_keys"),
    [
        ((KeyError(), KeyError(), "Paid.", "Paid."), (5, 5, 5, 5), [0, 0, 0, 1]),
        ((KeyError(), ToolError("Busy."), "Paid."), (5, "5", 5), [0, 0, 0]),
        ((KeyError(), "Paid.", "Paid."), (5, 6, 5), [0, 1, 0]),
        ((KeyError(), KeyError(), "Paid.", "Paid."), (5, "5", "5", 5), [0, 0, 0, 1]),
        ((ToolError("Declined."), "Paid."), (5, 5), [0, 1]),
    ],
)
async def test_retry_after_an_unexpected_exception_keeps_the_key_until_one_returns(
    outcomes, amounts, expected_keys
):
    pay, keys = make_payment_tool(*outcomes)
    script = [*(call("pay", {"cents": cents}) for cents in amounts), "Done."]
    assert (await run_script(script, tools=[pay])).result.output == "Done."
    assert number_keys(keys) == expected_keys


async def test_key_is_kept_across_the_tree():
    pay, keys = make_payment_tool(KeyError(), "Paid.")
    child = make_child_spec([call("pay", {"cents": 5}), "Failed."], tools=[pay])
    script = [make_delegate_call(), call("pay", {"cents": 5}), "Done."]
    await run_script(script, spec=NodeSpec("lead", tools=[pay, delegate(child)]))
    assert number_keys(keys) == [0, 0]


async def test_unknown_write_still_needs_approval_after_its_repeat_raises():
    pay, keys = make_payment_tool(httpx.ReadTimeout(""), KeyError())
    harness = Harness([call("pay", {"cents": 5})] * 3, tools=[pay])
    paused = await harness.run()
    assert get_statuses(paused) == ["unknown", "pending"]
    paused = await harness.run(decisions=[paused.pending[0].approve()])
    assert get_statuses(paused) == ["unknown", "error", "pending"]
    assert number_keys(keys) == [0, 0]


async def test_timeout_that_the_caller_is_handling_does_not_make_a_write_unknown():
    tools = [fake_tool("save", ToolError("Declined."), idempotent=True)]
    try:
        raise TimeoutError
    except TimeoutError:
        harness = await run_script([call("save"), "Done."], tools=tools)
    assert get_statuses(harness.result) == ["error"]
