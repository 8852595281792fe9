"""A tool's return value as data that JSON can hold, with its images and documents taken out."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from types import SimpleNamespace
from typing import Any

from symloop.messages import Media, media_type_of

_SCALARS = frozenset({str, int, float, bool, type(None)})
_COLLECTIONS = (list, tuple, Set, deque, ValuesView, Iterator)


def attachment_label(number: int, media: Media) -> str:
    """What stands in a result's text where the image or document was."""
    return f"[attachment {number}: {media.media_type}]"


def to_plain_data(value: object, attachments: list[Media]) -> Any:
    """The value as JSON data. Each `Media` in it is appended to `attachments`, and a label takes its place."""
    from pydantic_core import to_jsonable_python

    def convert_unknown(unknown: object) -> Any:
        data = _table_or_array_data(unknown)
        return str(unknown) if data is unknown else _unpack(data, attachments)

    return to_jsonable_python(
        _unpack(value, attachments), fallback=convert_unknown, bytes_mode="base64", inf_nan_mode="null"
    )


def _unpack(value: Any, attachments: list[Media]) -> Any:
    """Open every container, and leave dates, paths and the like to pydantic."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {key: item if type(item) in _SCALARS else _unpack(item, attachments) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [item if type(item) in _SCALARS else _unpack(item, attachments) for item in value]
    if isinstance(value, bytes):
        return _unpack(Media(value), attachments) if media_type_of(value) else _text_if_possible(value)
    if isinstance(value, Media):
        attachments.append(value)
        return attachment_label(len(attachments), value)
    if hasattr(type(value), "__pydantic_serializer__"):
        return _unpack_model(value, attachments)
    if dataclasses.is_dataclass(type(value)):
        return _unpack({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, attachments)
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return _unpack({field.name: getattr(value, field.name) for field in fields if field.repr}, attachments)
    if isinstance(value, SimpleNamespace):
        return _unpack(vars(value), attachments)
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas's gaps would come out as a real date, or as text.
        return None
    data = _table_or_array_data(value)
    return value if data is value else _unpack(data, attachments)


def _unpack_model(model: Any, attachments: list[Media]) -> Any:
    """A pydantic model writes its own JSON, with its aliases and exclusions, unless that would have to hold media."""
    count = len(attachments)
    unpacked = _unpack(model.__pydantic_serializer__.to_python(model, by_alias=True), attachments)
    return unpacked if len(attachments) > count else model


def _text_if_possible(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _table_or_array_data(value: Any) -> Any:
    """All the data of a table or an array, whose `str` shows only a few rows. Anything else comes back as it is.

    They are known by their methods, so that pandas, Polars, Arrow and NumPy need not be installed.
    """
    kind = type(value)
    if hasattr(kind, "itertuples"):  # pandas
        has_index = value.index.names != [None] or list(value.index) != list(range(len(value)))
        index_name = ", ".join(str(name or "index") for name in value.index.names)
        rows = list(value.itertuples(index=has_index, name=None))
        return {"columns": [index_name] * has_index + list(value.columns), "rows": rows}
    if hasattr(kind, "iter_rows") and hasattr(kind, "columns"):  # Polars
        return {"columns": value.columns, "rows": value.iter_rows()}
    if hasattr(kind, "to_frame"):  # One column of either
        return value.to_frame()
    if hasattr(kind, "astype") and getattr(value.dtype, "kind", None) in ("m", "M"):
        value = value.astype(str)  # NumPy would give times as counts of nanoseconds.
    method = next((name for name in ("tolist", "to_pylist", "to_dict") if hasattr(kind, name)), None)
    return getattr(value, method)() if method else value
