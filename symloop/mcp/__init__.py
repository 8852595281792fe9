"""The tools of an MCP server, for an agent's `tools`. Needs `symloop[mcp]`."""

from symloop.mcp.toolset import MCP

__all__ = ["MCP"]
