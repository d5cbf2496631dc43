import asyncio
import os
import signal
import sys
import time

import anyio
import pytest

from agentloop.errors import MisuseError
from agentloop.nodes.tool_context import ToolError
from agentloop.tools import shell_tool
from tests.tools.support import call_tool, is_running, wait_for_pids

IGNORE_SIGTERM_COMMAND = "trap '' TERM; sleep 60 & echo $$ $! > pids; echo started; wait"


def test_default_flags_and_argument_validation(tmp_path):
    shell = shell_tool(tmp_path)
    assert (shell.approval, shell.read_only, shell.confined) == (True, False, False)
    for invalid_options in ({"timeout": 0}, {"max_output": -1}, {"cwd": tmp_path / "missing"}):
        with pytest.raises(MisuseError):
            shell_tool(**{"cwd": tmp_path} | invalid_options)


async def test_stdout_and_stderr_are_merged_and_stdin_is_empty(tmp_path):
    output = await call_tool(
        shell_tool(tmp_path), command=r"pwd; printf 'é\377\n' >&2; cat; echo end"
    )
    assert output == f"{tmp_path}\né\ufffd\nend"
    assert await call_tool(shell_tool(tmp_path), command="true") == "[Exit code 0, and no output.]"


@pytest.mark.parametrize(
    ("command", "expected"),
    [("echo no; exit 3", "no\n[Exit code 3.]"), ("kill -9 $$", "[Killed by signal 9.]")],
)
async def test_nonzero_exit_raises_error_with_output(tmp_path, command, expected):
    with pytest.raises(ToolError) as raised:
        await call_tool(shell_tool(tmp_path), command=command)
    assert (str(raised.value), raised.value.unknown) == (expected, False)


async def test_long_output_keeps_head_and_tail(tmp_path):
    command = "printf start; head -c 20000000 /dev/zero; printf 'done!'"
    output = await call_tool(shell_tool(tmp_path, max_output=10), command=command)
    assert output == "start\n[20,000,000 bytes left out]\ndone!"


async def test_secrets_are_removed_from_environment_unless_in_env(tmp_path, monkeypatch):
    secrets = ["OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"]
    for name in [*secrets, "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_CUSTOM_HEADERS", "PGPASSWORD"]:
        monkeypatch.setenv(name, "hidden-value")
    monkeypatch.setenv("DB_PASS", "hidden-value")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:hidden-value@db.test/shop")
    monkeypatch.setenv("STORE", "host=db.test password=hidden-value")
    monkeypatch.setenv("GIT_CONFIG_KEY_7", "kept")
    monkeypatch.setenv("REMOTE", "ssh://git@box.test:22/a@b")
    output = await call_tool(shell_tool(tmp_path, env={"GH_TOKEN": "explicit"}), command="env")
    assert "hidden-value" not in output
    assert "REMOTE=ssh:" in output
    assert {"GH_TOKEN=explicit", "GIT_CONFIG_KEY_7=kept"} <= set(output.split("\n"))


async def test_timeout_kills_process_group_and_keeps_output(tmp_path):
    with pytest.raises(ToolError, match=r"started\n\[Timed out after 0.5 seconds") as raised:
        await call_tool(shell_tool(tmp_path, timeout=0.5), command=IGNORE_SIGTERM_COMMAND)
    assert raised.value.unknown
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


async def test_infinite_output_does_not_delay_timeout(tmp_path):
    with pytest.raises(ToolError, match="Timed out after"):
        await call_tool(shell_tool(tmp_path, timeout=0.1), command="yes")


async def test_cancellation_kills_process_group(tmp_path):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: call_tool(shell_tool(tmp_path), command=IGNORE_SIGTERM_COMMAND))
        pids = await wait_for_pids(tmp_path / "pids")
        assert all(map(is_running, pids))
        tasks.cancel_scope.cancel()
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_cancellation_during_startup_kills_process_group(tmp_path, anyio_backend):
    shell = shell_tool(tmp_path)
    for iteration_count in range(1, 10):
        task = asyncio.create_task(call_tool(shell, command="sleep 20 & echo $! >> pids; wait"))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        time.sleep(0.02)  # the command keeps running while the event loop is blocked
        task.cancel()
        await asyncio.wait([task], timeout=5)
        assert task.cancelled()
    assert not any(map(is_running, await wait_for_pids(tmp_path / "pids")))


async def test_sigterm_handler_runs_before_sigkill(tmp_path):
    command = "trap 'touch cleaned; exit' TERM; sleep 60 & wait"
    with pytest.raises(ToolError):
        await call_tool(shell_tool(tmp_path, timeout=0.3), command=command)
    assert (tmp_path / "cleaned").exists()


async def test_background_job_is_terminated_when_shell_exits(tmp_path):
    with anyio.fail_after(10):
        pid = await call_tool(shell_tool(tmp_path), command="sleep 60 & echo $!")
    assert not is_running(pid)


async def test_detached_daemon_does_not_block_call(tmp_path):
    code = "import subprocess as s; print(s.Popen(['sleep', '30'], start_new_session=True).pid)"
    with anyio.fail_after(10):
        pid = await call_tool(shell_tool(tmp_path), command=f'{sys.executable} -c "{code}"')
    os.kill(int(pid), signal.SIGKILL)


async def test_deleted_working_directory_raises_tool_error(tmp_path):
    shell = shell_tool(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ToolError, match="did not start"):
        await call_tool(shell, command="true")
