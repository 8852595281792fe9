"""The forms that an entry of an agent's `tools` can take, each turned into a `Tool`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from symloop.errors import ConfigError
from symloop.messages import ToolSpec
from symloop.tools.base import ClientTool, Tool
from symloop.tools.functions import FunctionTool


def as_tool(item: object) -> Tool:
    """The tool for a `Tool`, a function or a dict. Raises `ConfigError` for anything else."""
    match item:
        case Tool():
            return item
        case Mapping():
            return _tool_from_dict(dict(item))
        case _ if callable(item) and not isinstance(item, type):
            is_local = "<locals>" in getattr(item, "__qualname__", "<locals>")
            return FunctionTool(item) if is_local or hasattr(item, "__self__") else _cached_function_tool(item)
    raise ConfigError(f"{item!r} is not a tool. Use a function, a Tool, a toolset, or agent.as_tool(...).")


# Agents are often built for each request, and making a schema takes a millisecond. Closures and bound methods
# are not cached, because the cache would keep their data alive.
_cached_function_tool = functools.lru_cache(maxsize=4096)(FunctionTool)


def _tool_from_dict(definition: dict[str, Any]) -> Tool:
    cache_control = definition.pop("cache_control", None)
    match definition:
        case {"name": str(name), "input_schema": dict(schema)}:
            spec = ToolSpec(name, definition.get("description", ""), schema)
        case {"type": str(kind)} if kind not in ("function", "custom"):
            spec = ToolSpec(definition.get("name", kind.replace(":", "_")), "", {}, native=definition)
        case _:
            raise ConfigError('A tool given as a dict needs "name" and "input_schema", or a provider\'s own "type".')
    return ClientTool(spec, cache_control=cache_control)
