"""Other names for the properties that Claude refuses, such as `$filter` and `page[size]`."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping

from symloop.messages import json_bytes, to_json
from symloop.tools.fitting.walk import Schema, with_note

_PLAIN = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def plain_names(names: Collection[str]) -> dict[str, str]:
    """A plain name for each of a tool's properties that needs one.

    They depend on the tool alone, so arguments can be mapped back without knowing which provider wrote them.
    """
    stems = {name: _stem(name) for name in names if not _PLAIN.fullmatch(name)}
    uses = Counter([*names, *stems.values()]) if stems else {}
    return {
        name: stem if stem and uses[stem] == 1 else f"{stem}_{hashlib.sha256(json_bytes(name)).hexdigest()[:6]}"
        for name, stem in stems.items()
    }


def with_names(schema: Schema, new_names: Mapping[str, str]) -> Schema:
    """The schema with its top-level properties renamed. The old name is noted, as `<` and `>` carry meaning."""
    renamed = dict(schema)
    renamed["properties"] = {
        new_names.get(name, name): with_note(one, f"Stands for {to_json(name)}.") if name in new_names else one
        for name, one in schema["properties"].items()
    }
    if "required" in schema:
        renamed["required"] = [new_names.get(name, name) for name in schema["required"]]
    return renamed


def _stem(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_.-]+", "_", name).strip("_")[:57]
