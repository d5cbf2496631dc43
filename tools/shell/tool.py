"""The definition of the `shell` tool, and the execution of one command."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import anyio

from agentloop.nodes.spec import Tool
from agentloop.nodes.tool_context import ToolError
from agentloop.nodes.tool_decorator import tool
from agentloop.tools.process import OutputCapture, open_process_group, terminate_process_group
from agentloop.tools.shell.environment import remove_secrets
from agentloop.tools.validation import (
    check_byte_count,
    check_string_values,
    check_timeout,
    resolve_directory,
)

_LINGER_SECONDS = 0.2  # for background jobs, such as `tee`, to finish after the shell
_DRAIN_SECONDS = 2.0  # for the remaining output; only a daemon keeps the pipe open that long


def shell_tool(
    cwd: str | Path,
    *,
    approval: bool = True,
    timeout: float | None = 120.0,
    max_output: int = 48_000,
    env: Mapping[str, str] | None = None,
) -> Tool:
    """Return the `shell` tool, whose commands start in `cwd` with the privileges of this process.

    Commands inherit the environment without the variables that match a secret pattern, plus `env`.
    """
    working_directory = resolve_directory("cwd", cwd)
    check_timeout("timeout", timeout)
    check_byte_count("max_output", max_output)
    extra_variables = check_string_values("env", env)
    shell_path = shutil.which("bash") or "/bin/sh"

    # The tool enforces `timeout` instead of the kernel, so that the model gets the partial output.
    @tool(name="shell", approval=approval, timeout=None, interruptible=True, builtin=True)
    async def run_shell(command: str) -> str:
        """Run a command in a new shell, with no stdin. Background jobs end when it exits."""
        output = OutputCapture(max_output)
        environment = remove_secrets(os.environ) | extra_variables
        try:
            exit_code = await _run_command(
                [shell_path, "-c", command], working_directory, environment, timeout, output
            )
        except OSError as error:
            raise ToolError(f"The command did not start: {error}.", unknown=False) from None
        text = output.get_text(is_error=exit_code != 0)
        if exit_code == 0:
            return text or "[Exit code 0, and no output.]"
        if exit_code is None:
            reason = f"Timed out after {timeout:g} seconds"
        else:
            reason = f"Exit code {exit_code}" if exit_code > 0 else f"Killed by signal {-exit_code}"
        raise ToolError(f"{text}\n[{reason}.]".lstrip("\n"), unknown=exit_code is None)

    return run_shell


async def _run_command(
    command: list[str], cwd: Path, env: dict[str, str], timeout: float | None, output: OutputCapture
) -> int | None:
    """Return the exit code, or `None` if `timeout` expired."""
    exit_code = None
    async with (
        open_process_group(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT
        ) as process,
        anyio.create_task_group() as task_group,
    ):
        task_group.start_soon(output.read_stream, process.stdout)
        with anyio.move_on_after(timeout):
            exit_code = await process.wait()
        with anyio.move_on_after(_LINGER_SECONDS):
            await output.closed.wait()
        await terminate_process_group(process)
        task_group.cancel_scope.deadline = anyio.current_time() + _DRAIN_SECONDS
    return exit_code
