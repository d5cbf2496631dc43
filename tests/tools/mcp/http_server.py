"""The SDK's MCP server over streamable HTTP, listening on the socket with descriptor `argv[1]`."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def repeat(text: str, times: int) -> str:
    return text * times


@server.tool()
async def hang() -> None:
    await anyio.sleep_forever()


@server.tool()
def crash() -> None:
    os._exit(1)


mcp_app = server.streamable_http_app()


async def app(scope, receive, send):
    is_authorized = (
        scope["type"] != "http" or (b"authorization", b"Bearer valid") in scope["headers"]
    )
    await (mcp_app if is_authorized else Response(status_code=401))(scope, receive, send)


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none")).run([listener])
