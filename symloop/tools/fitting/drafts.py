"""From the schemas that servers really publish to valid JSON Schema 2020-12.

They come in drafts 3 to 7, in OpenAPI's dialect, and with the slips of whatever language wrote them.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from symloop.tools.fitting.walk import (
    DEFINITIONS,
    TAKE_A_LIST_OF_SCHEMAS,
    TAKE_NAMED_SCHEMAS,
    TAKE_ONE_SCHEMA,
    Schema,
    map_children,
    with_note,
)

_TYPES = {name: name for name in ("object", "array", "string", "integer", "number", "boolean", "null")} | {
    "dict": "object",
    "list": "array",
    "str": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "none": "null",
}
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUE_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("description", "title", "format", "pattern", "$ref", "$comment"), str),
    **dict.fromkeys(("uniqueItems", "readOnly", "writeOnly", "deprecated"), bool),
    **dict.fromkeys(("enum", "examples", "required", *TAKE_A_LIST_OF_SCHEMAS), (list, tuple)),
    **dict.fromkeys(("dependentRequired", *TAKE_NAMED_SCHEMAS), Mapping),
}
# References are rewritten to point into one `$defs` at the top, which leaves these with nothing to do.
_NO_LONGER_NEEDED = ("$schema", "$id", "id", "$anchor", "$defs", "definitions", "components")
_HOLD_SCHEMAS = TAKE_ONE_SCHEMA | TAKE_A_LIST_OF_SCHEMAS | TAKE_NAMED_SCHEMAS


def in_current_draft(root: Mapping[str, Any]) -> Schema:
    """The schema in JSON Schema 2020-12, with every reference in the form `#/$defs/name`."""
    return _Converter(root).convert_root()


class _Converter:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        """The name under `$defs` for each reference that has been met."""
        self._unconverted: list[tuple[str, object]] = []

    def convert_root(self) -> Schema:
        converted, definitions = self._convert(self._root), {}
        while self._unconverted:
            name, target = self._unconverted.pop()
            definitions[name] = self._convert(target)
        if not definitions:
            return converted
        converted["$defs"] = _in_order_of(self._root.get("$defs") or {}, definitions)
        return _in_order_of(self._root, converted)

    def _convert(self, given: object) -> Schema:
        if not isinstance(given, Mapping):
            return {"not": {}} if given is False else _with_valid_type({"type": given})
        schema = {keyword: value for keyword, value in given.items() if keyword not in _NO_LONGER_NEEDED}
        _rename_old_keywords(schema)
        schema = {keyword: value for keyword, value in schema.items() if _is_valid(keyword, value)}
        schema = _with_valid_pattern(_with_valid_type(map_children(schema, self._convert)))
        if "$ref" not in schema:
            return schema
        if name := self._name_of(schema["$ref"]):
            return schema | {"$ref": DEFINITIONS + name}
        missing = schema.pop("$ref")
        return with_note(schema, f"Its type is {missing}, whose definition is not available.")

    def _name_of(self, reference: str) -> str | None:
        if reference not in self._names:
            if (target := _follow(self._root, reference)) is None:
                return None
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2].lstrip("#"), flags=re.ASCII) or "root"
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self._unconverted.append((name, target))
        return self._names[reference]


def _in_order_of(model: Mapping[str, Any], values: Schema) -> Schema:
    """Key order is part of the cached prefix."""
    return {name: values[name] for name in model if name in values} | values


def _follow(root: Mapping[str, Any], reference: str) -> object:
    """What a reference points at within the schema, or None. Nothing is ever fetched."""
    start, *steps = unquote(reference).split("/")
    target: Any = root
    try:
        for step in steps:
            is_list = isinstance(target, list | tuple)
            target = target[int(step) if is_list else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if start == "#" else None


def _rename_old_keywords(schema: Schema) -> None:
    if isinstance(schema.get("items"), list | tuple):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    schema.pop("additionalItems", None)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(exclusive) is True:
            schema[exclusive] = schema.pop(bound, None)
    if "divisibleBy" in schema:
        schema["multipleOf"] = schema.pop("divisibleBy")
    if isinstance(dependencies := schema.pop("dependencies", None), Mapping):
        for name, needs in dependencies.items():
            keyword = "dependentSchemas" if isinstance(needs, Mapping) else "dependentRequired"
            earlier = schema[keyword] if isinstance(schema.get(keyword), Mapping) else {}
            schema[keyword] = {**earlier, name: [needs] if isinstance(needs, str) else needs}
    if schema.get("properties") == []:  # PHP writes an empty object as a list.
        schema["properties"] = {}
    _gather_required(schema)
    if isinstance(schema.get("enum"), list | tuple):
        schema["enum"] = [choice for choice in schema["enum"] if _is_json(choice)]
    if schema.pop("nullable", None) is True:
        _allow_null(schema)


def _gather_required(schema: Schema) -> None:
    """Draft 3 says `required: true` on the property itself."""
    listed, properties = schema.get("required"), schema.get("properties")
    names = [name for name in listed if isinstance(name, str)] if isinstance(listed, list | tuple) else []
    if isinstance(properties, Mapping):
        names += [name for name, one in properties.items() if isinstance(one, Mapping) and one.get("required") is True]
    if names or isinstance(listed, list | tuple):
        schema["required"] = list(dict.fromkeys(names))


def _allow_null(schema: Schema) -> None:
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    if kinds := schema.get("type"):
        schema["type"] = [*(kinds if isinstance(kinds, list | tuple) else [kinds]), "null"]
    elif narrowing := {key: schema.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema}:
        schema["anyOf"] = [narrowing, {"type": "null"}]


def _is_valid(keyword: str, value: Any) -> bool:
    if keyword in _COUNTS or keyword in _BOUNDS:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        if keyword in _COUNTS:
            return is_number and value >= 0 and value == int(value)
        return is_number and (keyword != "multipleOf" or value > 0)
    if keyword == "dependentRequired" and isinstance(value, Mapping):
        return all(isinstance(names, list) and all(isinstance(one, str) for one in names) for names in value.values())
    if not isinstance(value, _VALUE_TYPES.get(keyword, object)):
        return False
    if keyword == "enum" or keyword in TAKE_A_LIST_OF_SCHEMAS:
        return bool(value)
    return keyword in _HOLD_SCHEMAS or _is_json(value)


def _is_json(value: object) -> bool:
    """False for a default of `math.inf`, which Python would write as a word that JSON does not have."""
    if not isinstance(value, str | int):
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            return False
    return True


def _with_valid_type(schema: Schema) -> Schema:
    if "type" not in schema:
        return schema
    given = schema["type"]
    kinds = [_TYPES.get(str(kind).lower()) for kind in (given if isinstance(given, list | tuple) else [given])]
    if None in kinds or not kinds or given is None:  # Such as "any".
        return {keyword: value for keyword, value in schema.items() if keyword != "type"}
    return schema | {"type": kinds[0] if isinstance(given, str) else list(dict.fromkeys(kinds))}


def _with_valid_pattern(schema: Schema) -> Schema:
    r"""OpenAI refuses a pattern that Python cannot compile, such as `\p{L}+`."""
    with suppress(re.error, OverflowError):
        re.compile(schema.get("pattern", ""))
        return schema
    pattern = schema.pop("pattern")
    return with_note(schema, f"It must match {pattern}")
