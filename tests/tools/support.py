"""Helpers that call a tool without a loop, create files and inspect processes."""

import inspect
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio

from agentloop.values.capability import UNLIMITED

PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)
STDIO_SERVER = [sys.executable, Path(__file__).parent / "mcp" / "stdio_server.py"]


async def call_tool(tool, capability=UNLIMITED, /, **arguments):
    keywords = dict(tool.parse(json.dumps(arguments)))
    if tool.context_parameter:
        keywords[tool.context_parameter] = SimpleNamespace(capability=capability)
    if inspect.iscoroutinefunction(tool.function):
        return await tool.function(**keywords)
    return await anyio.to_thread.run_sync(lambda: tool.function(**keywords))


def index_by_name(tools):
    return SimpleNamespace(**{tool.name: tool for tool in tools})


def create_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def run_git(root, *arguments):
    settings = ["user.name=Test", "user.email=test@example.com", "core.excludesFile="]
    command = [
        "git",
        "-C",
        root,
        *(argument for setting in settings for argument in ("-c", setting)),
        *arguments,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


async def wait_for_pids(path):
    """Wait until a process has written a line of pids to `path`, and return them."""
    with anyio.fail_after(20):
        while not (path.exists() and path.read_text().endswith("\n")):
            await anyio.sleep(0.01)
    return [int(pid) for pid in path.read_text().split()]
