"""Strict schemas. A provider makes the model's arguments match one exactly, but takes only a part of JSON Schema."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from symloop.messages import to_json
from symloop.tools.fitting.walk import DEFINITIONS, Schema, map_children, reachable, with_note

_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"}
_KEYWORDS |= {"$ref", "$defs", "description", "title", "default", "format"}
_OPENAI_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")

CLAUDE_MAX_TOOLS, CLAUDE_MAX_OPTIONAL, CLAUDE_MAX_UNIONS = 20, 24, 16
MAX_CHARS = 15_000
"""Below this size a schema is within each of OpenAI's limits on names and choices."""


class _NotStrict(Exception):
    pass


def strict_schema(root: Schema, *, all_required: bool) -> Schema | None:
    """The strict form of a portable schema, or None if that could not say the same.

    OpenAI wants `all_required`. An optional property then accepts null, which is later read as "left out".
    """
    if len(to_json(root)) > MAX_CHARS or (not all_required and _is_recursive(root)):
        return None
    try:
        return _strict(root, all_required)
    except _NotStrict:
        return None


def is_within_claude_limits(schemas: Sequence[Schema]) -> bool:
    """Whether one request may have all of these strict schemas."""
    parts = [part for schema in schemas for part in reachable(schema)]
    optional = sum(len(part.get("properties", {}).keys() - part.get("required", ())) for part in parts)
    unions = sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts)
    return len(schemas) <= CLAUDE_MAX_TOOLS and optional <= CLAUDE_MAX_OPTIONAL and unions <= CLAUDE_MAX_UNIONS


def _strict(given: Schema, all_required: bool) -> Schema:
    schema = dict(given)
    if schema.pop("discriminator", None) and "oneOf" in schema:  # A tag keeps the branches apart, so these are alike.
        schema["anyOf"] = schema.pop("oneOf")
    if not _can_be_strict(schema, all_required):
        raise _NotStrict
    schema = map_children(schema, lambda child: _strict(child, all_required))
    if "properties" in schema:
        schema["additionalProperties"] = False
    return _with_all_required(schema) if all_required else schema


def _can_be_strict(schema: Schema, all_required: bool) -> bool:
    kinds = schema.get("type", "")
    return (
        schema.keys() <= (_KEYWORDS | _OPENAI_BOUNDS if all_required else _KEYWORDS)
        and not schema.keys().isdisjoint(("type", "anyOf", "$ref"))
        and schema.get("format") in _FORMATS
        and not any(isinstance(choice, dict | list) for choice in schema.get("enum", [schema.get("const")]))
        and ("array" not in kinds or isinstance(schema.get("items"), dict))
        and ("object" not in kinds or ("properties" in schema and schema.get("additionalProperties", False) is False))
    )


def _with_all_required(schema: Schema) -> Schema:
    if (default := schema.pop("default", None)) is not None:
        schema = with_note(schema, f"The default is {to_json(default)}.")
    if "$ref" in schema and len(schema) > 1:  # OpenAI allows nothing beside a reference.
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    if "properties" in schema:
        required = schema.get("required", [])
        schema["properties"] = {
            name: one if name in required else _nullable(one) for name, one in schema["properties"].items()
        }
        schema["required"] = [*required, *(name for name in schema["properties"] if name not in required)]
    return schema


def _nullable(schema: Schema) -> Schema:
    null = {"type": "null"}
    if "anyOf" not in schema:
        return {"anyOf": [schema, null]}
    return schema if null in schema["anyOf"] else schema | {"anyOf": [*schema["anyOf"], null]}


def _is_recursive(root: Schema) -> bool:
    references = {
        DEFINITIONS + name: {part["$ref"] for part in reachable(one) if "$ref" in part}
        for name, one in root.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False
