import asyncio
import json
import socket
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import anyio
import pytest

from agentloop.errors import MisuseError
from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools import mcp_tools
from tests.tools.support import (
    PNG,
    STDIO_SERVER,
    call_tool,
    index_by_name,
    is_running,
    wait_for_pids,
)
from tests.tracebacks import format_traceback_with_locals


async def test_all_pages_are_listed_and_hints_set_read_only(tmp_path):
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path, approval=True) as tools:
        assert len(tools) == 9
        read_only_names = [tool.name for tool in tools if tool.read_only]
        assert read_only_names == ["environment", "hang_read_only", "crash_read_only"]
        assert all(tool.approval != tool.read_only and not tool.confined for tool in tools)
        arguments = {"name": "n", "self": 1, "reads": None, "a-b": []}
        assert await call_tool(index_by_name(tools).echo, **arguments) == json.dumps(
            ["echo", arguments]
        )
    assert (tmp_path / "exited").exists()
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))
    with pytest.raises(ToolError, match="not sent"):
        await call_tool(tools[0])


async def test_read_only_option_overrides_server_hints(tmp_path):
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path, read_only=["ec*"], prefix="my_") as tools:
        assert [tool.name for tool in tools if tool.read_only] == ["my_echo"]


async def test_tool_names_are_valid_and_unique(tmp_path):
    server_names = ["a.b", "a/b", "a_b", "c.d", "3d", "read_result", "搜索", "x" * 70, "x" * 71]
    async with mcp_tools([*STDIO_SERVER, *server_names], cwd=tmp_path) as tools:
        names = {json.loads(await call_tool(tool))[0]: tool.name for tool in tools[9:]}
    assert list(names) == server_names
    assert len({*names.values(), "read_result"}) == len(server_names) + 1
    assert (names["a_b"], names["c.d"], names["3d"]) == ("a_b", "c_d", "_3d")


async def test_server_inherits_no_secrets_except_env(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hidden")
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path, env={"GH_TOKEN": "explicit"}) as tools:
        environment = json.loads(await call_tool(index_by_name(tools).environment))
    assert "OPENAI_API_KEY" not in environment
    assert environment["GH_TOKEN"] == "explicit"


async def test_all_content_types_are_converted(tmp_path):
    def build_image_block(data):
        return {"type": "image", "data": b64encode(data).decode(), "mimeType": "image/jpeg"}

    content = [
        build_image_block(PNG),
        build_image_block(PNG + bytes(4 << 20)),
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "note://a", "text": "words"}},
        {"type": "resource_link", "uri": "note://b", "name": "b"},
    ]
    async with mcp_tools([*STDIO_SERVER, "surrogate"], cwd=tmp_path) as tool_list:
        tools = index_by_name(tool_list)
        assert await call_tool(tools.reply, content=content) == [
            Media.from_bytes(PNG, "image/png"),
            "[Left out image/jpeg data: This image/png is over the 3,932,160 bytes that a model "
            "takes.]",
            "[Left out audio/wav data, which a model cannot take.]",
            "[note://a]\nwords",
            "[b: note://b]",
        ]
        assert await call_tool(tools.reply, content=[], structuredContent={"a": 1}) == '{"a": 1}'
        assert await call_tool(tools.surrogate) == "half \ufffd"


async def test_error_is_unknown_only_if_call_may_have_executed(tmp_path):
    error_result = {"isError": True, "content": [{"type": "text", "text": "request failed"}]}
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path) as tool_list:
        tools = index_by_name(tool_list)
        for tool, arguments, unknown in [
            (tools.reply, error_result, False),
            (tools.reject, {"code": -32601}, False),
            (tools.reject, {"code": -32602}, True),
            (tools.reject, {"code": -32603}, True),
        ]:
            with pytest.raises(ToolError, match="request failed") as raised:
                await call_tool(tool, **arguments)
            assert raised.value.unknown == unknown


@pytest.mark.parametrize(("name", "unknown"), [("crash", True), ("crash_read_only", False)])
async def test_server_crash_fails_calls_but_not_context(tmp_path, name, unknown):
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path) as tools:
        with (
            pytest.raises(ToolError, match="Connection closed") as first_error,
            anyio.fail_after(10),
        ):
            await call_tool(getattr(index_by_name(tools), name))
        with pytest.raises(ToolError, match="not sent") as second_error:
            await call_tool(index_by_name(tools).echo)
    assert (first_error.value.unknown, second_error.value.unknown) == (unknown, False)
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


async def test_cancellation_is_sent_to_server_and_connection_stays_open(tmp_path):
    async with mcp_tools(STDIO_SERVER, cwd=tmp_path) as tools:
        with anyio.move_on_after(0.2):
            await call_tool(index_by_name(tools).hang)
        assert await call_tool(index_by_name(tools).echo)
    assert "notifications/cancelled" in (tmp_path / "log").read_text()


async def test_caller_exception_propagates_unwrapped(tmp_path):
    for error in (KeyError("mine"), ExceptionGroup("mine", [KeyError()])):
        with pytest.raises(type(error)) as raised:
            async with mcp_tools(STDIO_SERVER, cwd=tmp_path):
                raise error
        assert raised.value is error
        assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


async def call_blocked_server(directory, ready):
    async with mcp_tools(STDIO_SERVER, cwd=directory) as tools:
        with anyio.move_on_after(0.1):
            await call_tool(index_by_name(tools).block)
        ready.set()
        await call_tool(index_by_name(tools).echo, text="fills the pipe" * 50_000)


async def test_cancellation_terminates_blocked_server_and_its_child(tmp_path):
    ready = anyio.Event()
    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call_blocked_server, tmp_path, ready)
            await ready.wait()
            await anyio.sleep(0.1)
            tasks.cancel_scope.cancel()
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_repeated_asyncio_cancellation_terminates_server(tmp_path, anyio_backend):
    ready, initial_tasks = anyio.Event(), asyncio.all_tasks()
    task = asyncio.create_task(call_blocked_server(tmp_path, ready))
    await ready.wait()
    for _ in range(2):
        await anyio.sleep(0.1)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == initial_tasks
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


@pytest.mark.parametrize(
    ("server", "timeout", "message"),
    [
        (["./missing"], 20, "No such file"),
        ("sh -c 'echo Set FOO first >&2'", 20, "Set FOO first"),
        (["sleep", "60"], 0.2, "no response in 0.2 seconds"),
        ([*STDIO_SERVER, "infinite"], 20, "exceeds 1000 pages"),
    ],
    ids=["missing", "exits", "silent", "infinite list"],
)
async def test_connection_error_names_cause(tmp_path, server, timeout, message):
    with pytest.raises(ConnectionError, match=message):
        async with mcp_tools(server, cwd=tmp_path, connect_timeout=timeout):
            pass


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ("", {}, "empty"),
        ("true", {"env": {"KEY": None}}, r"env\['KEY'\] must be a str"),
        ("true", {"headers": {"A": "b"}}, "for a server that is a URL"),
        ("true", {"read_only": "echo"}, "list of strings"),
        ("http://127.0.0.1:0", {"headers": {"A": "b\nc"}}, "one line"),
    ],
)
async def test_invalid_option_is_rejected_before_connecting(server, options, message):
    with pytest.raises(MisuseError, match=message):
        async with mcp_tools(server, **options):
            pass


async def test_missing_extra_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MisuseError, match=r'pip install "\.\[mcp\]"'):
        async with mcp_tools(STDIO_SERVER):
            pass


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, Path(__file__).with_name("http_server.py")]
        server = subprocess.Popen([*command, str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    with server:
        yield f"http://127.0.0.1:{port}/mcp?key=private"
        server.kill()


async def test_http_server_authentication_cancellation_and_crash(url):
    with pytest.raises(ConnectionError, match="HTTP status 401") as unauthorized:
        async with mcp_tools(url):
            pass
    assert "private" not in str(unauthorized.value)
    async with mcp_tools(url, headers={"Authorization": "Bearer valid\n"}) as tool_list:
        tools = index_by_name(tool_list)
        with anyio.move_on_after(0.2):
            await call_tool(tools.hang)
        assert await call_tool(tools.repeat, text="ab", times=1 << 20) == "ab" * (1 << 20)
        with pytest.raises(ToolError) as raised, anyio.fail_after(20):
            await call_tool(tools.crash)
        assert raised.value.unknown
        assert "private" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [{}, {"timeout": 0}, {"cwd": "missing"}, {"headers": {"Authorization": "hunter2"}}],
)
async def test_traceback_with_locals_contains_no_secret(options):
    with pytest.raises((ConnectionError, MisuseError)) as caught:
        async with mcp_tools("./missing --key hunter2", env={"KEY": "hunter2"}, **options):
            pass
    assert "hunter2" not in format_traceback_with_locals(caught.value)
