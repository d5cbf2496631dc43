"""Built-in tools. They use only the API that is available to any other tool."""

from agentloop.tools.delegation import delegate
from agentloop.tools.fetch.tool import fetch_tool
from agentloop.tools.files.tools import file_tools
from agentloop.tools.mcp.tools import mcp_tools
from agentloop.tools.shell.tool import shell_tool

__all__ = ["delegate", "fetch_tool", "file_tools", "mcp_tools", "shell_tool"]
