"""The forms that an entry of an agent's `tools` can take, each turned into a `Tool`."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from symloop.errors import ConfigError
from symloop.messages import ToolSpec
from symloop.tools.base import ClientTool, Tool
from symloop.tools.builtin import builtin_spec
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
    if cache_control and definition.get("defer_loading"):
        raise ConfigError(f"Tool {definition.get('name')!r} has defer_loading, so it cannot also have cache_control.")
    return ClientTool(_spec_from_dict(definition), cache_control=cache_control)


def _spec_from_dict(definition: dict[str, Any]) -> ToolSpec:
    match definition:
        case {"name": str(name), "input_schema": Mapping() as schema, **rest}:
            return _function_spec(name, schema, rest)
        case {"type": "function", "function": Mapping() as inner, **rest}:  # Chat Completions
            return _spec_from_dict({"type": "function", **inner, **rest})
        case {"type": "function", "name": str(name), **rest}:  # Responses
            return _function_spec(name, rest.pop("parameters", None) or {"type": "object", "properties": {}}, rest)
        case {"type": "custom", "name": str()}:
            return builtin_spec(definition)
        case {"type": str(kind)} if kind not in ("function", "custom"):
            return builtin_spec(definition)
    raise ConfigError('A tool given as a dict needs "name" and "input_schema", or a provider\'s own "type".')


def _function_spec(name: str, schema: Mapping[str, Any], fields: dict[str, Any]) -> ToolSpec:
    fields.pop("type", None)
    spec = ToolSpec(
        name=name,
        description=fields.pop("description", None) or "",
        schema=schema,
        defer=bool(fields.pop("defer_loading", False)),
        strict=bool(fields.pop("strict", False)),
        provider_fields=fields,
    )
    try:
        json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The fields of tool {name!r} must be plain JSON values: {error}.") from error
    return spec
