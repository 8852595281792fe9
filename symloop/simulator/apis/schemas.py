"""The tool schemas that providers answer with a 400."""

from __future__ import annotations

import re
from collections.abc import Iterator

from symloop.simulator.apis.base import require
from symloop.simulator.wire import Json

_PROPERTY_NAME = r"^[a-zA-Z0-9_.-]{1,64}$"
_COMBINATORS = {"oneOf", "allOf", "anyOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}


def check_for_claude(schema: Json, path: str, *, strict: bool) -> None:
    """Reject a schema that Claude does not take."""
    require(schema["type"] == "object", f"{path}.type: not 'object'")
    require(not schema.keys() & _COMBINATORS, f"{path}: does not support oneOf, allOf, or anyOf at the top level")
    is_plain = all(re.fullmatch(_PROPERTY_NAME, name) for name in schema.get("properties") or ())
    require(is_plain, f"{path}.properties: Property keys should match pattern '{_PROPERTY_NAME}'")
    for node in _nodes(schema):
        is_old_draft = isinstance(node.get("items"), list) or isinstance(node.get("required"), bool)
        require(not is_old_draft, f"{path}: JSON schema is invalid. It must match JSON Schema draft 2020-12")
        if strict:
            is_closed = node.get("type") != "object" or node.get("additionalProperties") is False
            require(is_closed, f"{path}: For 'object' type, 'additionalProperties' must be explicitly set to false")
            require(not node.keys() & _BOUNDS, f"{path}: bounds are not supported in a strict schema")


def check_for_openai(function: Json) -> None:
    """Reject a function whose parameters OpenAI does not take."""
    schema, invalid = function.get("parameters") or {}, f"Invalid schema for function '{function['name']}'"
    require(not schema.keys() & _COMBINATORS, f"{invalid}: it cannot have 'oneOf'/'anyOf'/'allOf' at the top level.")
    for node in _nodes(schema):
        require(node.get("type") != "array" or "items" in node, f"{invalid}: array schema missing items.")
        if function.get("strict") and node.get("type") == "object":
            require(node.get("additionalProperties") is False, f"{invalid}: 'additionalProperties' must be false.")
            is_all_required = set(node.get("required") or ()) == set(node.get("properties") or ())
            require(is_all_required, f"{invalid}: 'required' must include every key in properties.")


def _nodes(schema: object) -> Iterator[Json]:
    if isinstance(schema, list):
        for item in schema:
            yield from _nodes(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _nodes(list(value.values()))
            elif keyword in ("items", "prefixItems", "additionalProperties", *_COMBINATORS):
                yield from _nodes(value)
