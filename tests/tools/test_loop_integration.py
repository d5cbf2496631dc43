"""The built-in tools, called through `AgentLoop`."""

import json
from dataclasses import replace

import anyio
import httpx
import pytest

from agentloop import AgentLoop, Budget, Capability, Media, NodeInput, NodeSpec
from agentloop.testing import ScriptedProvider, call
from agentloop.tools import delegate, fetch_tool, file_tools, mcp_tools, shell_tool
from tests.tools.support import PNG, STDIO_SERVER, create_files, is_running, run_git, wait_for_pids


async def run_agent(tools, *turns, **input_options):
    loop = AgentLoop(ScriptedProvider([*turns, "Done."]))
    return await loop.run_node(NodeInput(NodeSpec("agent", tools=tools), "Go.", **input_options))


def get_statuses(result):
    return [receipt.status for receipt in result.receipts]


async def test_edits_in_one_batch_execute_in_order(tmp_path):
    create_files(tmp_path, {"a": "one\r\n", "b.png": PNG})
    batch = [
        call("edit_file", {"path": "a", "old": "one", "new": "two"}),
        call("edit_file", {"path": "a", "old": "two", "new": "two\nthree"}),
        call("read_file", {"path": "a"}),
        call("read_file", {"path": "../a"}),
        call("read_file", {"path": "a", "line": 0}),
        call("read_file", {"path": "b.png"}),
    ]
    result = await run_agent(file_tools(tmp_path, write=True), batch)
    assert get_statuses(result) == ["ok", "ok", "ok", "error", "invalid", "ok"]
    assert result.receipts[2].result == "1\ttwo\n2\tthree"
    assert result.messages[-2].results[-1].media == (Media.from_bytes(PNG, "image/png"),)


async def test_invalid_arguments_produce_errors_without_traceback(tmp_path):
    paths = ["a\0b", "\ud83d", "x" * 5000, "", "/"]
    batch = [call("read_file", json.dumps({"path": path})) for path in paths]
    batch += [call("search_files", {"pattern": "x", "glob": glob}) for glob in ("{a", "[z-a]")]
    batch.append(call("shell", {"command": "echo " + "x" * (4 << 20)}))
    tools = [*file_tools(tmp_path), shell_tool(tmp_path, approval=False)]
    loop = AgentLoop(ScriptedProvider([batch, "Done."], context_window=10**8))
    result = await loop.run_node(NodeInput(NodeSpec("agent", tools=tools), "Go."))
    assert [(r.status, r.traceback) for r in result.receipts] == [("error", None)] * len(batch)


async def test_path_capability_allows_file_tools_and_denies_shell(tmp_path):
    create_files(tmp_path, {"src/a": "mine", "b": "not mine"})
    tools = [*file_tools(tmp_path), shell_tool(tmp_path, approval=False)]
    batch = [call("read_file", {"path": path}) for path in ("src/a", "b")]
    batch.append(call("shell", {"command": "rm b"}))
    result = await run_agent(tools, batch, capability=Capability(paths=[tmp_path / "src"]))
    assert get_statuses(result) == ["ok", "error", "denied"]
    assert (tmp_path / "b").exists()


async def test_shell_command_waits_for_approval(tmp_path):
    loop = AgentLoop(ScriptedProvider([call("shell", {"command": "echo x >> made"}), "Done."]))
    job = NodeInput(NodeSpec("agent", tools=[shell_tool(tmp_path)]), "Go.")
    (pending,) = (await loop.run_node(job)).pending
    assert not (tmp_path / "made").exists()
    assert get_statuses(await loop.run_node(replace(job, decisions=[pending.approve()]))) == ["ok"]
    assert (tmp_path / "made").read_text() == "x\n"


async def test_run_deadline_kills_shell_command(tmp_path):
    command = call("shell", {"command": "sleep 60 & echo $$ $! > pids; wait"})
    result = await run_agent(
        [shell_tool(tmp_path, approval=False)], command, budget=Budget(seconds=1)
    )
    assert (result.termination.kind, get_statuses(result)) == ("budget_exhausted", ["unknown"])
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


async def test_slow_response_body_times_out():
    async def generate_slow_body():
        while True:
            await anyio.sleep(0.01)
            yield b"."

    transport = httpx.MockTransport(
        lambda request: httpx.Response(200, content=generate_slow_body())
    )
    fetch = fetch_tool(timeout=0.2, allow_private=True, transport=transport)
    assert get_statuses(await run_agent([fetch], call("fetch", {"url": "http://192.0.2.1/"}))) == [
        "timeout"
    ]


async def test_real_git_and_time_mcp_servers(tmp_path, mcp_servers, recent_git):
    run_git(tmp_path, "init")
    create_files(tmp_path, {"a": "text"})
    repository = {"repo_path": str(tmp_path)}
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    async with (
        mcp_tools(
            [mcp_servers / "mcp-server-git", "--repository", tmp_path],
            env={"GIT_PYTHON_GIT_EXECUTABLE": recent_git},
        ) as git_tools,
        mcp_tools([mcp_servers / "mcp-server-time"]) as time_tools,
    ):
        tools = git_tools + time_tools
        batch = [
            call("git_add", {**repository, "files": ["a"]}),
            call("git_commit", {**repository, "message": "Add a"}),
            call("git_status", repository),
            call("convert_time", zones),
            call("get_current_time", {"timezone": "Nowhere/Else"}),
        ]
        read_only_result = await run_agent(tools, batch, capability=Capability(read_only=True))
        assert get_statuses(read_only_result) == ["denied", "denied", "ok", "ok", "error"]
        assert "Untracked" in read_only_result.receipts[2].result
        assert "T21:00:00+09:00" in read_only_result.receipts[3].result
        assert get_statuses(await run_agent(tools, batch)) == ["ok", "ok", "ok", "ok", "error"]
    assert run_git(tmp_path, "log", "--format=%s") == "Add a\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hang", ["unknown", "ok"]),
        ("hang_read_only", ["timeout", "ok"]),
        ("crash", ["unknown", "error"]),
        ("crash_read_only", ["error", "error"]),
    ],
)
async def test_mcp_server_hang_or_crash_produces_receipt(tmp_path, name, expected):
    async with mcp_tools(
        STDIO_SERVER, cwd=tmp_path, timeout=0.5 if "hang" in name else 20
    ) as tools:
        result = await run_agent(tools, call(name), call("echo", {"self": 1}))
    assert (result.termination.kind, get_statuses(result)) == ("completed", expected)


async def test_concurrent_runs_share_one_mcp_connection(tmp_path):
    results = {}

    async def call_echo(tools, n):
        results[n] = (await run_agent(tools, call("echo", {"n": n}))).receipts[0].result

    async with mcp_tools(STDIO_SERVER, cwd=tmp_path) as tools, anyio.create_task_group() as runs:
        for n in range(30):
            runs.start_soon(call_echo, tools, n)
    assert results == {n: json.dumps(["echo", {"n": n}]) for n in range(30)}


async def test_root_cancellation_leaks_no_task_or_process(tmp_path):
    def create_child(name, tools, tool_call):
        return delegate(
            NodeSpec(name, tools=tools, model=ScriptedProvider([tool_call])), parallel=True
        )

    async def run_children():
        async with mcp_tools(STDIO_SERVER, cwd=tmp_path) as tools:
            command = call("shell", {"command": "sleep 60 & echo $$ $! > shell; wait"})
            children = [
                create_child("caller", tools, call("block")),
                create_child("runner", [shell_tool(tmp_path, approval=False)], command),
            ]
            await run_agent(
                children, [call(child_tool.name, {"task": "Go."}) for child_tool in children]
            )

    initial_task_ids = {task.id for task in anyio.get_running_tasks()}
    with anyio.fail_after(30):
        async with anyio.create_task_group() as root:
            root.start_soon(run_children)
            pids = await wait_for_pids(tmp_path / "shell") + await wait_for_pids(tmp_path / "pids")
            while "tools/call" not in (tmp_path / "log").read_text():
                await anyio.sleep(0.01)
            assert all(map(is_running, pids))
            root.cancel_scope.cancel()
    assert not any(map(is_running, pids))
    assert {task.id for task in anyio.get_running_tasks()} <= initial_task_ids
