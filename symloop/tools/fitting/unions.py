"""A plain object in place of a union or a reference at the top of a schema, where providers refuse both.

The object has the properties of every branch. Which of them go together is said in its description.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from symloop.messages import to_json
from symloop.tools.fitting.walk import DEFINITIONS, Schema, any_of, definition, reachable, with_note

_REFUSED_AT_THE_TOP = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const", "not", "discriminator")


@dataclass
class _Object:
    """What a schema says about an object, once its references and branches are merged."""

    properties: dict[str, Schema] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    description: str = ""

    def add(self, other: _Object) -> None:
        """Take in the demands of a schema that also applies."""
        for name, schema in other.properties.items():
            self.properties[name] = schema | self.properties.get(name, {})
        self.required += [name for name in other.required if name not in self.required]
        self.notes += other.notes
        self.description = self.description or other.description


def with_object_at_top(root: Schema) -> Schema | None:
    """The schema as one object with properties, or None if it accepts no object at all."""
    if root.keys().isdisjoint(_REFUSED_AT_THE_TOP):
        return root | {"type": "object"} if _allows_object(root) else None
    if (merged := _Merger(root).merge(root)) is None:
        return None
    flat = {keyword: value for keyword, value in root.items() if keyword not in _REFUSED_AT_THE_TOP}
    flat |= {"type": "object", "properties": merged.properties}
    if merged.required:
        flat["required"] = merged.required
    if merged.description or merged.notes:
        flat["description"] = " ".join([merged.description, *merged.notes]).strip()
    # The branches' own definitions would be paid for on every request.
    used = {schema.get("$ref") for schema in reachable(flat)}
    definitions = {name: one for name, one in flat.pop("$defs", {}).items() if DEFINITIONS + name in used}
    return flat | {"$defs": definitions} if definitions else flat


def _allows_object(schema: Schema) -> bool:
    return "object" in schema.get("type", "object") and schema.get("not") != {}


class _Merger:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._merged: dict[str, _Object | None] = {}

    def merge(self, schema: Schema) -> _Object | None:
        if not _allows_object(schema):
            return None
        merged = _Object(
            properties=dict(schema.get("properties", {})),
            required=list(schema.get("required", ())),
            description=schema.get("description", ""),
        )
        parts = [self.merge(part) for part in schema.get("allOf", ())]
        parts += [self._merge_union(schema[keyword], merged) for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            parts.append(self._merge_reference(schema["$ref"]))
        for keyword in ("then", "else"):  # The condition is lost, so these properties become optional ones.
            if isinstance(schema.get(keyword), dict) and (conditional := self.merge(schema[keyword])):
                added = {name: one for name, one in conditional.properties.items() if name not in merged.properties}
                parts.append(_Object(properties=added))
        for part in parts:
            if part is None:
                return None
            merged.add(part)
        return merged

    def _merge_reference(self, reference: str) -> _Object | None:
        if reference not in self._merged:
            self._merged[reference] = _Object()  # A definition that includes itself adds nothing the second time.
            self._merged[reference] = self.merge(definition(self._root, reference))
        return self._merged[reference]

    def _merge_union(self, schemas: list[Schema], shared: _Object) -> _Object | None:
        branches = [branch for branch in map(self.merge, schemas) if branch]
        if len(branches) < 2:
            return branches[0] if branches else None
        union = _Object(required=[name for name in branches[0].required if all(name in b.required for b in branches)])
        for name in dict.fromkeys(name for branch in branches for name in branch.properties):
            forms = [branch.properties[name] for branch in branches if name in branch.properties]
            # One branch's narrowing of a shared property must not bind the other branches.
            if name not in shared.properties or len(forms) == len(branches):
                union.properties[name] = _either(forms)
        listed = "; ".join(f"({number}) {_describe(branch)}" for number, branch in enumerate(branches, 1))
        union.notes = [f"Give the arguments of one of these forms, where ? marks an optional one: {listed}."]
        return union


def _choices(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _either(forms: list[Schema]) -> Schema:
    """One property, which several branches define in their own ways."""
    if all(form == forms[0] for form in forms) or not all(map(_choices, forms)):
        return any_of(forms)
    choices = {to_json(choice): choice for form in forms for choice in _choices(form)}
    merged: Schema = {"enum": list(choices.values())}
    if all(isinstance(choice, str) for choice in merged["enum"]):
        merged = {"type": "string"} | merged
    for description in dict.fromkeys(form["description"] for form in forms if "description" in form):
        merged = with_note(merged, description)
    return merged


def _describe(branch: _Object) -> str:
    words = []
    for name in dict.fromkeys([*branch.properties, *branch.required]):
        choices = _choices(branch.properties.get(name, {}))
        fixed = f"={to_json(choices[0])}" if len(choices) == 1 else ""
        words.append(f"{name}{'' if name in branch.required else '?'}{fixed}")
    remarks = " ".join([branch.description, *branch.notes]).strip()
    return (", ".join(words) or "none") + (f" [{remarks}]" if remarks else "")
