"""`mcp_tools`: call the tools of an MCP server."""
