"""One session with an MCP server, owned by one task.

Replay compares the results of MCP tools, so the text of each `ToolError` must not change.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp import Client, MCPError, types

from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools.mcp.content import convert_block
from agentloop.tools.mcp.transports import HttpTransport, StdioTransport

_MAX_PAGES = 1000


class Connection:
    def __init__(self, transport: HttpTransport | StdioTransport) -> None:
        self._transport = transport
        self._client: Client | None = None
        self._tools: list[types.Tool] = []
        self._error_message = ""
        self._connect_finished = anyio.Event()

    @asynccontextmanager
    async def open_session(self, timeout: float | None) -> AsyncIterator[list[types.Tool]]:
        """Run the SDK in a separate task, so that its errors never cancel or wrap the caller's."""
        caller_error: BaseException | None = None
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._run_session)
            try:
                await self._wait_until_connected(timeout)
                yield self._tools
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                caller_error = error  # re-raised below, so it is not wrapped in an exception group
            finally:
                task_group.cancel_scope.cancel()
        if caller_error is not None:
            raise caller_error

    async def _wait_until_connected(self, timeout: float | None) -> None:
        with anyio.move_on_after(timeout):
            await self._connect_finished.wait()
        if self._client is None:
            reason = self._error_message or f"no response in {timeout} seconds"
            message = f"Could not connect to the MCP server {self._transport.name!r}: {reason}"
            raise ConnectionError(f"{message}\n{self._transport.get_diagnostics()}".strip())

    async def _run_session(self) -> None:
        try:
            # With validation, a schema mismatch would report a completed call as failed.
            async with Client(
                self._transport.open_streams(), validate_tool_results=False
            ) as client:
                self._tools = await _list_tools(client)
                self._client = client
                self._connect_finished.set()
                await anyio.sleep_forever()
        except Exception as error:
            self._error_message = _get_error_message(error)
        finally:
            self._client = None
            self._connect_finished.set()

    async def call_tool(
        self, name: str, is_read_only: bool, /, **arguments: Any
    ) -> str | list[str | Media]:
        server_label = f"The MCP server {self._transport.name!r}"
        if self._client is None or self._transport.is_closed:
            message = f"{server_label} is no longer connected, so the call was not sent."
            raise ToolError(message, unknown=False)
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            # Servers also return "invalid params" for an error raised while the tool executes.
            is_rejected = isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND
            raise ToolError(
                f"{server_label} failed the call: {_get_error_message(error)}",
                unknown=not (is_read_only or is_rejected),
            ) from None
        parts = [convert_block(block) for block in result.content]
        if result.structured_content is not None and not any(
            isinstance(part, str) for part in parts
        ):
            parts.append(json.dumps(result.structured_content, ensure_ascii=False))
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            message = text or f"{server_label} reported an error, with no message."
            raise ToolError(message, unknown=False)
        return parts if any(isinstance(part, Media) for part in parts) else text


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return list(tools.values())
    raise ValueError(f"its tool list exceeds {_MAX_PAGES} pages")


def _get_error_message(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
