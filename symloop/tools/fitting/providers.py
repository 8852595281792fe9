"""The changes to a portable schema that depend on the model's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from symloop.messages import ToolSpec
from symloop.models import Rules
from symloop.tools.fitting.names import plain_names, with_names
from symloop.tools.fitting.portable import UnusableSchema, portable_schema
from symloop.tools.fitting.strict import is_within_claude_limits, strict_schema
from symloop.tools.fitting.walk import Schema, any_of, map_children


def fit_tools(specs: Sequence[ToolSpec], rules: Rules) -> list[ToolSpec]:
    """The same tools in the same order, each with a schema that a model with these rules accepts."""
    fitted = [spec if spec.native else _fit_tool(spec, rules) for spec in specs]
    if rules.strict_tools == "unsupported":
        return fitted
    all_required = rules.strict_tools == "all_required"
    for index, spec in enumerate(fitted):
        is_wanted = (spec.strict or spec.prefers_strict) and not spec.native
        if is_wanted and (schema := strict_schema(dict(spec.schema), all_required=all_required)):
            others = [dict(other.schema) for other in fitted if other.strict and other is not spec]
            if spec.strict or all_required or is_within_claude_limits([*others, schema]):
                fitted[index] = replace(spec, schema=schema, strict=True)
    return fitted


def _fit_tool(spec: ToolSpec, rules: Rules) -> ToolSpec:
    try:
        schema = portable_schema(spec.schema)
    except UnusableSchema:  # An agent leaves such a tool out. For any other caller it must not fail the request.
        schema = {"type": "object", "properties": {}}
    fields = spec.provider_fields
    if rules.arrays_need_items:
        schema = _with_items(schema)
        schema.setdefault("properties", {})  # The same providers refuse an object without this at the top.
    if rules.plain_property_names and (new_names := plain_names(schema.get("properties", ()))):
        schema = with_names(schema, new_names)
        if "input_examples" in fields:
            fields = {**fields, "input_examples": [_renamed(one, new_names) for one in fields["input_examples"]]}
    return replace(spec, schema=schema, provider_fields=fields)


def _with_items(given: Schema) -> Schema:
    schema = map_children(given, _with_items)
    if "array" in schema.get("type", "") and not isinstance(schema.get("items"), dict):
        members = schema.get("prefixItems", [])
        if schema.get("items") is False:
            schema.setdefault("maxItems", len(members))
        # A tuple's `items` applies to no member. It is made to match them for servers that ignore `prefixItems`.
        schema["items"] = any_of(members) if schema.get("maxItems") == len(members) else {}
    return schema


def _renamed(arguments: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in arguments.items()}
