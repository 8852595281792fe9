"""Arguments that are almost right, corrected where the tool's schema leaves one meaning.

Models write a list as a string that holds its JSON, or null for "use the default", and tend to repeat that after an
error. A value that the schema accepts as it stands is never touched.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from symloop.messages import clean
from symloop.tools.fitting import plain_names
from symloop.tools.fitting.walk import Schema, definition

_JSON_TYPES: dict[type, tuple[str, ...]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}


class ArgumentCorrector:
    """Corrects JSON against one schema, whose references all have the form `#/$defs/name`."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = dict(schema)
        self._own_names = {plain: own for own, plain in plain_names(schema.get("properties", ())).items()}

    def correct_json(self, text: str) -> str:
        """The corrected text. It is the same text if nothing needs correcting, or if it is not JSON."""
        if not text.strip():
            return "{}"
        try:
            given = json.loads(text)
            corrected = self.correct(given)
            if corrected == given:
                return text
            return clean(json.dumps(corrected, ensure_ascii=False, separators=(",", ":"), allow_nan=False))
        except (ValueError, RecursionError):
            return text

    def correct(self, value: Any) -> Any:
        """The corrected value, with the tool's own names for any properties that a provider saw under others."""
        if self._root.get("type") == "object":
            value = _decoded(value) if isinstance(value, str) else value
            value = {} if value is None or value == [] else value
        if self._own_names and isinstance(value, dict):
            value = {self._own_names.get(name, name): item for name, item in value.items()}
        return self._correct(value, self._forms([self._root]))

    def _correct(self, value: Any, forms: list[Schema]) -> Any:
        if (
            isinstance(value, str)
            and not _is_accepted(value, forms)
            and _is_accepted(decoded := _decoded(value), forms)
        ):
            value = decoded
        if isinstance(value, dict):
            return self._correct_object(value, [form for form in forms if _is_accepted(value, [form])])
        if isinstance(value, list):
            return self._correct_list(value, [form for form in forms if _is_accepted(value, [form])])
        return value

    def _correct_object(self, value: dict[str, Any], forms: list[Schema]) -> dict[str, Any]:
        if len(forms) > 1:
            forms = [form for form in forms if _tags_match(value, form)]
        corrected = {}
        for name, item in value.items():
            declaring = [form for form in forms if name in form.get("properties", ())]
            schemas = [form["properties"][name] for form in declaring]
            item_forms = self._forms(schemas or [form.get("additionalProperties") for form in forms])
            is_optional = any(name not in form.get("required", ()) for form in declaring)
            if not (item is None and is_optional and not _is_accepted(None, item_forms)):
                corrected[name] = self._correct(item, item_forms)
        return corrected

    def _correct_list(self, value: list[Any], forms: list[Schema]) -> list[Any]:
        if not any("prefixItems" in form for form in forms):
            item_forms = self._forms([form.get("items") for form in forms])
            return [self._correct(item, item_forms) for item in value]
        return [
            self._correct(item, self._forms([_item_schema(form, index) for form in forms]))
            for index, item in enumerate(value)
        ]

    def _forms(self, schemas: list[Any]) -> list[Schema]:
        """The alternatives that these schemas allow, with references followed and unions opened."""
        return [form for schema in schemas for form in self._alternatives(schema, set())]

    def _alternatives(self, schema: Any, followed: set[str]) -> Iterator[Schema]:
        if not isinstance(schema, dict):
            yield {}
        elif "type" in schema and (schema["type"] != "object" or "properties" in schema):
            yield schema
        elif reference := schema.get("$ref"):
            if reference not in followed:
                followed.add(reference)
                yield from self._alternatives(definition(self._root, reference), followed)
        elif branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            for branch in branches:
                yield from self._alternatives(branch, followed)
        else:
            yield schema


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_accepted(value: Any, forms: list[Schema]) -> bool:
    """Whether any form takes a value of this JSON type. Bounds and formats are for the tool to check."""
    for form in forms:
        if declared := form.get("type"):
            if any(kind in declared for kind in _JSON_TYPES[type(value)]):
                return True
        elif value in form.get("enum", [form.get("const", value)]):
            return True
    return False


def _tags_match(value: dict[str, Any], form: Schema) -> bool:
    """Whether the fields that tell a union's branches apart, such as `kind`, agree with this branch."""
    tags = {name: one["const"] for name, one in form.get("properties", {}).items() if "const" in one}
    return all(value.get(name) in (tag, None) for name, tag in tags.items())


def _item_schema(form: Schema, index: int) -> Any:
    members = form.get("prefixItems", ())
    return members[index] if index < len(members) else form.get("items")
