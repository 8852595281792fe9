"""A server's tools, in the form that providers accept."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from symloop.errors import ToolError
from symloop.messages import ToolCall, ToolSpec
from symloop.tools.fitting import UnusableSchema, portable_schema, unusable_schema

if TYPE_CHECKING:
    from mcp.types import Tool

MAX_NAME_CHARS = 64


def name_for(prefix: str, name: str) -> str:
    """The name that the model sees. It depends on no other tool, so one that is added renames none."""
    whole = f"{prefix}_{name}" if prefix else name
    allowed = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
    if allowed == whole and 0 < len(whole) <= MAX_NAME_CHARS:
        return whole
    return f"{allowed[: MAX_NAME_CHARS - 7]}_{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def spec_of(prefix: str, tool: Tool, *, defer: bool) -> ToolSpec:
    """A server's tool, as the model is told of it."""
    schema = {**tool.input_schema, "properties": tool.input_schema.get("properties", {})}
    return ToolSpec(name_for(prefix, tool.name), tool.description or "", schema, defer=defer)


async def tolerate_odd_tools(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware for the mcp package, which would refuse a server's whole list over one tool that breaks the rules."""
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(listed := result.get("tools"), list):
        return result
    named = [tool for tool in listed if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    if len(named) < len(listed):
        logging.getLogger("symloop").warning("Left out %d MCP tools that have no name.", len(listed) - len(named))
    return result | {"tools": [_valid_tool(tool) for tool in named]}


def _valid_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Only the fields that we use, so that a mistake in any other does no harm."""
    try:
        schema = portable_schema(tool.get("inputSchema") or {})
    except UnusableSchema as error:  # It stays in the list, so that the agent can name it as it leaves it out.
        schema = unusable_schema(str(error))
    return {"name": tool["name"], "description": str(tool.get("description") or ""), "inputSchema": schema}


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """The arguments to send to the server. Raises `ToolError` unless they are a JSON object."""
    from pydantic_core import from_json

    try:
        arguments = from_json(call.arguments_json.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ToolError("Invalid arguments. They must be a JSON object.")
    return arguments
