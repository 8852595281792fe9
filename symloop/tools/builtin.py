"""The providers' built-in tools. The provider runs some, such as web search, and leaves the others to its client."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from symloop.errors import ConfigError
from symloop.messages import ToolSpec

_RUN_BY_THE_CLIENT = re.compile(
    r"(bash|text_editor|memory|computer|wait)_\d{8}"  # Anthropic's
    r"|apply_patch|local_shell|shell|computer|computer_use_preview|custom"  # OpenAI's
)


def builtin_spec(definition: Mapping[str, Any]) -> ToolSpec:
    """The spec of a built-in tool, from its definition in the provider's own format."""
    if not isinstance(definition, Mapping) or not isinstance(kind := definition.get("type"), str):
        raise ConfigError(f'{definition!r} is not a built-in tool. It must be a dict with the provider\'s "type".')
    is_hosted_shell = kind == "shell" and (definition.get("environment") or {}).get("type", "local") != "local"
    return ToolSpec(
        name=definition.get("name", kind.replace(":", "_")),
        description="",
        schema={},
        native=dict(definition),
        runs_on_client=bool(_RUN_BY_THE_CLIENT.fullmatch(kind)) and not is_hosted_shell,
    )
