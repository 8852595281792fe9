"""Reading what a subclass of `Agent` declares: its own attributes and its `@tool` methods.

Each function takes `base`, which is `Agent` itself. What that class and its ancestors define is not the user's.
"""

from __future__ import annotations

import inspect
from typing import Any

from symloop.config.spelling import check_attributes
from symloop.errors import ConfigError
from symloop.tools import FunctionTool, Tool


def check_subclass(cls: type, base: type) -> None:
    """Refuse a tool method that hides part of `base`, and an attribute that looks like a misspelt setting."""
    if taken := next((name for name in _declared_tools(cls, base) if hasattr(base, name)), None):
        raise ConfigError(f'The tool method {taken} hides part of Agent. Rename it, and use @tool(name="{taken}").')
    attributes = {
        name: value
        for name, value in _members(cls, base)
        if not (inspect.isfunction(value) or isinstance(value, Tool | staticmethod | classmethod))
    }
    check_attributes(cls.__name__, attributes)


def tool_methods(agent: object, base: type) -> list[Tool]:
    """The agent's `@tool` methods. A plain method that overrides one stays a tool."""
    declared = _declared_tools(type(agent), base)
    current = {name: getattr(agent, name) for name in declared}
    return [
        value if isinstance(value, Tool) else declared[name].with_function(value)
        for name, value in current.items()
        if value is not None
    ]


def _members(cls: type, base: type) -> list[tuple[str, Any]]:
    return [member for each in reversed(cls.__mro__) if each not in base.__mro__ for member in vars(each).items()]


def _declared_tools(cls: type, base: type) -> dict[str, FunctionTool]:
    return {name: value for name, value in _members(cls, base) if isinstance(value, FunctionTool)}
