"""Creates a `Tool` for each tool of an MCP server."""

import re
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from traceback import clear_frames

import anyio

from agentloop.errors import MisuseError
from agentloop.nodes.spec import READ_RESULT, Tool
from agentloop.tools.validation import check_string_values, check_timeout, resolve_directory
from agentloop.util.globs import matches_any_glob
from agentloop.util.validation import check_items, check_strings
lazy from agentloop.tools.mcp.connection import Connection
lazy from agentloop.tools.mcp.transports import HttpTransport, StdioTransport

_MAX_NAME_LENGTH = 64


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str | Path],
    *,
    prefix: str = "",
    read_only: Sequence[str] | None = None,
    approval: bool = False,
    timeout: float | None = 120.0,
    connect_timeout: float | None = 60.0,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[list[Tool]]:
    """Connect to a server for the duration of the context, and yield its tools.

    `server` is a URL, which takes `headers`, or a command, which takes `env` and `cwd`.
    `read_only` lists globs of the server's tool names, and overrides the server's hints.
    With `approval`, every call that is not read-only requires approval.
    Raises `ConnectionError` if the server does not start or respond.
    """
    try:
        check_timeout("timeout", timeout)
        check_timeout("connect_timeout", connect_timeout)
        read_only_globs = None if read_only is None else check_strings("read_only", read_only)
        connection = await _create_connection(server, env, cwd, headers)
    except Exception as error:
        clear_frames(error.__traceback__)
        raise
    finally:
        del server, env, headers  # they can contain keys, and error reporters print locals
    async with connection.open_session(connect_timeout) as server_tools:
        tools = []
        names = _build_tool_names([server_tool.name for server_tool in server_tools], prefix)
        for name, server_tool in zip(names, server_tools, strict=True):
            if read_only_globs is None:
                annotations = server_tool.annotations
                is_read_only = bool(annotations and annotations.read_only_hint)
            else:
                is_read_only = matches_any_glob(server_tool.name, read_only_globs)
            tools.append(
                Tool(
                    name,
                    server_tool.description or server_tool.title or "",
                    {"properties": {}, **server_tool.input_schema},
                    partial(connection.call_tool, server_tool.name, is_read_only),
                    read_only=is_read_only,
                    approval=approval and not is_read_only,
                    timeout=timeout,
                )
            )
        yield tools


async def _create_connection(
    server: str | Sequence[str | Path],
    env: Mapping[str, str] | None,
    cwd: str | Path | None,
    headers: Mapping[str, str] | None,
) -> Connection:
    if find_spec("mcp") is None:
        raise MisuseError(
            'MCP requires an extra: run `pip install ".[mcp]"` in agentloop\'s directory.'
        )
    # The SDK takes most of a second to import, so a thread keeps it from blocking other runs.
    await anyio.to_thread.run_sync(import_module, "mcp")

    if isinstance(server, str) and re.match("(?i)https?://", server):
        if env or cwd:
            raise MisuseError("env and cwd are for a server that is a command; pass headers.")
        return Connection(HttpTransport(server, _validate_headers(headers)))
    if headers:
        raise MisuseError("headers are for a server that is a URL; pass env.")
    arguments = shlex.split(server) if isinstance(server, str) else server
    command = check_items("server", arguments, str | Path, "arguments, or a command or URL")
    if not command:
        raise MisuseError("server is empty; pass a command or a URL.")
    directory = None if cwd is None else resolve_directory("cwd", cwd)
    return Connection(
        StdioTransport(list(map(str, command)), check_string_values("env", env), directory)
    )


def _validate_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    # A token read from a file ends with a newline, and the HTTP library's error would quote it.
    headers = check_string_values("headers", headers)
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise MisuseError(f"headers[{name!r}] must be one line of printable ASCII.")
    return headers


def _build_tool_names(originals: list[str], prefix: str) -> list[str]:
    """Return unique names that every vendor accepts, independent of the order of `originals`."""
    sanitized = [re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", prefix + n) for n in originals]
    name_counts = Counter([READ_RESULT, *sanitized])

    def make_unique(original: str, name: str) -> str:
        is_unchanged = name == prefix + original and name != READ_RESULT
        if len(name) <= _MAX_NAME_LENGTH and (is_unchanged or name_counts[name] == 1):
            return name
        return f"{name[: _MAX_NAME_LENGTH - 9]}_{sha256(original.encode()).hexdigest()[:8]}"

    return list(map(make_unique, originals, sanitized, strict=True))
