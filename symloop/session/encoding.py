"""The stored form of a session's records: JSON, with each value's type under "$"."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from dataclasses import fields
from typing import Any

from symloop.errors import StoreError
from symloop.messages import Media, Stop
from symloop.session.records import STORED_TYPES, Record, Step
from symloop.usage import Usage

_SHAPES = {kind: (name, [field.name for field in fields(kind)]) for name, kind in STORED_TYPES.items()}


def _flatten(value: Any) -> object:
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, Usage):
        return value.counts()
    name, field_names = _SHAPES[type(value)]
    return {"$": name} | {field_name: getattr(value, field_name) for field_name in field_names}


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_flatten).encode


def encode(record: Record) -> bytes:
    return _to_json(record).encode(errors="surrogatepass")


def decode(data: bytes) -> Record:
    try:
        record: Record = _restore(json.loads(data))
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError("A record of this session is damaged, or comes from a newer symloop.") from error
    return record


def _restore(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restore, value))
    if not isinstance(value, dict) or "$" not in value:
        return value
    kind = STORED_TYPES[value.pop("$")]
    values = {name: _restore(item) for name, item in value.items()}
    if kind is Media:
        values["data"] = b64decode(values["data"])
    elif kind is Step:
        values["stop"] = Stop(values["stop"])
        values["usage"] = values["usage"] and Usage(**values["usage"])
    return kind(**values)
