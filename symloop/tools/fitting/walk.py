"""Moving through a JSON Schema without mistaking data, such as a default or a property's name, for a keyword."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Schema = dict[str, Any]

DEFINITIONS = "#/$defs/"
TAKE_ONE_SCHEMA = frozenset(
    {"items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else", "contentSchema"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
TAKE_A_LIST_OF_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
TAKE_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs"})


def map_children(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which `change` has been applied to each schema directly inside. A lone true or false is kept."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in TAKE_ONE_SCHEMA and not isinstance(value, bool):
            changed[keyword] = change(value)
        elif keyword in TAKE_A_LIST_OF_SCHEMAS:
            changed[keyword] = [change(child) for child in value]
        elif keyword in TAKE_NAMED_SCHEMAS:
            changed[keyword] = {name: change(child) for name, child in value.items()}
    return changed


def children(schema: Schema) -> list[Schema]:
    """The schemas directly inside, apart from those under `$defs`."""
    found: list[Schema] = []
    map_children({**schema, "$defs": {}}, found.append)
    return found


def reachable(root: Schema) -> Iterator[Schema]:
    """The root and every schema that it holds or refers to. Each definition comes once."""
    waiting, followed = [root], set[str]()
    while waiting:
        yield (schema := waiting.pop())
        waiting += children(schema)
        if (reference := schema.get("$ref")) and reference not in followed:
            followed.add(reference)
            waiting.append(definition(root, reference))


def definition(root: Mapping[str, Any], reference: str) -> Schema:
    """What a reference of the form `#/$defs/name` stands for. An unknown one accepts anything."""
    found: Schema = root.get("$defs", {}).get(reference.removeprefix(DEFINITIONS), {})
    return found


def any_of(schemas: list[Schema]) -> Schema:
    """The shortest schema that accepts what any of these does."""
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    if {} in distinct or not distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def with_note(schema: Schema, note: str) -> Schema:
    """A copy whose description ends in `note`. It tells the model what the keywords can no longer say."""
    return schema | {"description": f"{schema.get('description', '')} {note}".strip()}
