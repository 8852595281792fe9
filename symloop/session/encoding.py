"""The stored form of a session's records: JSON, with each value's type under "$" and the record's format under "v".

A reader ignores fields that it does not know, so a field with a default can be added without a new format.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from dataclasses import fields
from typing import Any

from symloop.errors import StoreError
from symloop.messages import Media, Stop
from symloop.session.records import STORED_TYPES, Record, Step
from symloop.usage import Usage

RECORD_FORMAT = 2

_UNREADABLE = "A record of this session is damaged, or comes from a newer symloop."
_SHAPES = {kind: (name, [field.name for field in fields(kind)]) for name, kind in STORED_TYPES.items()}
_USAGE_FIELDS = [field.name for field in fields(Usage)]
# The other records of format 1 differ from today's only in having no "v".
_CHANGED_SINCE_FORMAT_1 = (b'{"$":"step"', b'{"$":"compaction"')


def _flatten(value: Any) -> Any:
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, Usage):
        return value.counts()
    name, field_names = _SHAPES[type(value)]
    flat = {"$": name} | {field_name: getattr(value, field_name) for field_name in field_names}
    if isinstance(value, Step):
        flat["markers"] = _named_markers(value.markers)
    return flat


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_flatten).encode


def encode(record: Record) -> bytes:
    """A record as it is stored. `decode` gives back an equal one."""
    return _to_json(_flatten(record) | {"v": RECORD_FORMAT}).encode(errors="surrogatepass")


def decode(data: bytes) -> Record:
    """Read a stored record. Raises `StoreError` if it cannot be read."""
    try:
        stored = json.loads(data)
    except ValueError as error:
        raise StoreError(_UNREADABLE) from error
    return restore(stored)


def restore(stored: Any) -> Record:
    """`decode`, for a record whose JSON is parsed already."""
    try:
        if stored.get("v", 1) > RECORD_FORMAT:
            raise StoreError("A record of this session comes from a newer symloop. Upgrade symloop.")
        record: Record = _restore(stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(_UNREADABLE) from error
    return record


def upgrade_record(data: bytes) -> bytes:
    """A record of format 1 in a form that `decode` reads. It is the same object if nothing has to change."""
    from symloop.cache.upgrade import upgrade_snapshot

    if not data.startswith(_CHANGED_SINCE_FORMAT_1):
        return data
    try:
        stored = json.loads(data)
        stored["planner"] = upgrade_snapshot(stored["planner"])
        if "markers" in stored:
            stored["markers"] = _named_markers(stored["markers"])
    except (ValueError, KeyError, TypeError):
        return data  # `decode` reports the damage when the session is used.
    return _to_json(stored | {"v": RECORD_FORMAT}).encode(errors="surrogatepass")


def _named_markers(markers: Any) -> list[dict[str, Any]]:
    return [{"index": index, "ttl": ttl} for index, ttl in markers]


def _restore(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restore, value))
    if not isinstance(value, dict) or "$" not in value:
        return value
    kind = STORED_TYPES[value["$"]]
    values = {name: _restore(value[name]) for name in _SHAPES[kind][1] if name in value}
    if kind is Media:
        values["data"] = b64decode(values["data"])
    elif kind is Step:
        values["stop"] = Stop(values["stop"])
        values["markers"] = tuple((marker["index"], marker["ttl"]) for marker in values["markers"])
        if usage := values["usage"]:
            values["usage"] = Usage(**{name: usage[name] for name in _USAGE_FIELDS if name in usage})
    return kind(**values)
