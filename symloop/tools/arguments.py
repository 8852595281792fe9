"""Arguments that are almost right, corrected where the tool's schema leaves one meaning.

Models write a list as a string that holds its JSON, or null for "use the default", and tend to repeat that after an
error. A value that the schema accepts as it stands is never touched.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from symloop.messages import clean
from symloop.tools.fitting import plain_names
from symloop.tools.fitting.walk import Schema, definition

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}


class ArgumentCorrector:
    """Corrects JSON against one schema, whose references all have the form `#/$defs/name`."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._takes_object = schema.get("type") == "object"
        self._top = _Place(schema, [schema])
        self._own_names = {plain: own for own, plain in plain_names(schema.get("properties", ())).items()}

    @property
    def renames_properties(self) -> bool:
        """Whether a provider may have been shown other names than the schema's own."""
        return bool(self._own_names)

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
        if self._takes_object:
            value = _decoded(value) if isinstance(value, str) else value
            value = {} if value is None or value == [] else value
        if self._own_names and isinstance(value, dict):
            value = {self._own_names.get(name, name): item for name, item in value.items()}
        return self._top.correct(value)


class _Place:
    """A place in the arguments, with the forms that a value there may take. Inner places are made when first met."""

    def __init__(self, root: Mapping[str, Any], schemas: list[Any], *, is_optional: bool = False) -> None:
        self._root = root
        self._forms = [form for schema in schemas for form in _alternatives(root, schema, set())]
        self._types = {kind for form in self._forms for kind in _types_of(form)}
        self._objects = [form for form in self._forms if dict in _types_of(form)]
        self._arrays = [form for form in self._forms if list in _types_of(form)]
        self._declared = {name for form in self._objects for name in form.get("properties", ())}
        self._tuple_length = max((len(form.get("prefixItems", ())) for form in self._arrays), default=0)
        self._inner: dict[str | int | None, _Place] = {}
        self.null_means_absent = is_optional and type(None) not in self._types

    def correct(self, value: Any) -> Any:
        if type(value) is str and str not in self._types and type(decoded := _decoded(value)) in self._types:
            value = decoded
        if type(value) is list and self._arrays:
            return [self._item(min(index, self._tuple_length)).correct(item) for index, item in enumerate(value)]
        if type(value) is not dict or not self._objects:
            return value
        if len(self._objects) > 1:
            matching = [branch for form, branch in self._branches if _tags_match(value, form)]
            if len(matching) == 1:
                return matching[0].correct(value)
        corrected = {}
        for name, item in value.items():
            place = self._property(name if name in self._declared else None)
            if item is not None or not place.null_means_absent:
                corrected[name] = place.correct(item)
        return corrected

    @functools.cached_property
    def _branches(self) -> list[tuple[Schema, _Place]]:
        return [(form, _Place(self._root, [form])) for form in self._objects]

    def _property(self, name: str | None) -> _Place:
        """None stands for every name that the schema does not declare."""
        if name not in self._inner:
            declaring = [form for form in self._objects if name in form.get("properties", ())]
            schemas = [form["properties"][name] for form in declaring]
            self._inner[name] = _Place(
                self._root,
                schemas or [form.get("additionalProperties") for form in self._objects],
                is_optional=any(name not in form.get("required", ()) for form in declaring),
            )
        return self._inner[name]

    def _item(self, index: int) -> _Place:
        if index not in self._inner:
            self._inner[index] = _Place(self._root, [_item_schema(form, index) for form in self._arrays])
        return self._inner[index]


def _alternatives(root: Mapping[str, Any], schema: Any, followed: set[str]) -> Iterator[Schema]:
    """The forms that a schema allows, with references followed and unions opened."""
    if not isinstance(schema, Mapping):
        yield {}
    elif "type" in schema and (schema["type"] != "object" or "properties" in schema):
        yield dict(schema)
    elif reference := schema.get("$ref"):
        if reference not in followed:
            followed.add(reference)
            yield from _alternatives(root, definition(root, reference), followed)
    elif branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for branch in branches:
            yield from _alternatives(root, branch, followed)
    else:
        yield dict(schema)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _types_of(form: Schema) -> set[type]:
    """The types of the values that a form takes. Bounds and formats are for the tool to check."""
    if "type" not in form and (choices := [form["const"]] if "const" in form else form.get("enum")):
        return set(map(type, choices))
    declared = form.get("type", _PYTHON_TYPES)
    return {kind for name, kinds in _PYTHON_TYPES.items() if name in declared for kind in kinds}


def _tags_match(value: dict[str, Any], form: Schema) -> bool:
    """Whether the fields that tell a union's branches apart, such as `kind`, agree with this branch."""
    tags = {name: one["const"] for name, one in form.get("properties", {}).items() if "const" in one}
    return all(value.get(name) in (tag, None) for name, tag in tags.items())


def _item_schema(form: Schema, index: int) -> Any:
    members = form.get("prefixItems", ())
    return members[index] if index < len(members) else form.get("items")
