"""The form of a schema that does not depend on the provider."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache, cached

from symloop.messages import ToolSpec
from symloop.tools.fitting.drafts import in_current_draft
from symloop.tools.fitting.unions import with_object_at_top
from symloop.tools.fitting.walk import Schema

CACHED_SCHEMA_CHARS = 2_000_000


class UnusableSchema(ValueError):
    """A schema that cannot describe a tool's arguments. The text says why."""


def portable_schema(schema: object) -> Schema:
    """The schema in JSON Schema 2020-12, with a plain object at the top. It is shared, so do not change it.

    Raises `UnusableSchema` if it has no such form.
    """
    if not isinstance(schema, Mapping):
        raise UnusableSchema("its input schema is not a JSON object")
    try:
        return _portable_schema(schema, repr(schema))[0]
    except RecursionError:
        raise UnusableSchema("its input schema is nested too deeply") from None


def unusable_schema(reason: str) -> Schema:
    """A valid schema that accepts nothing, for which `why_unusable` gives `reason`."""
    return {"type": "object", "not": {}, "$comment": reason}


def why_unusable(spec: ToolSpec) -> str | None:
    """Why no provider could be told of this tool, or None if it can be declared."""
    try:
        if not spec.native:
            portable_schema(spec.schema)
    except UnusableSchema as error:
        return str(error)
    return None


# Agents are often built for each request, with the same tools.
@cached(
    LRUCache(CACHED_SCHEMA_CHARS, getsizeof=lambda entry: entry[1]), key=lambda _, text: text, lock=threading.Lock()
)
def _portable_schema(schema: Mapping[str, Any], text: str) -> tuple[Schema, int]:
    current = in_current_draft(schema)
    if "$ref" in schema and "$ref" not in current and "properties" not in current:
        raise UnusableSchema("its input schema refers to a definition that it does not include")
    if (flat := with_object_at_top(current)) is None:
        raise UnusableSchema(current.get("$comment") or "its input schema does not accept an object of arguments")
    return flat, len(text)
