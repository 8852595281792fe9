"""A client's JSON body, split without being parsed, so that whatever is not edited leaves byte for byte."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from symloop.meter.apis import Api

MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(float_hook=float).decode  # Without the hook, 1e999 is an error.
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_split_list = msgspec.json.Decoder(list[Raw]).decode


class Body:
    """One request to a model. Raises `ValueError` if it is not one."""

    def __init__(self, api: Api, raw: bytes) -> None:
        self.api = api
        self.raw = raw
        self.fields = _split_object(raw)
        self.head = {name: self.fields[name] for name in api.head_fields if self._has(name)}
        """The tools and instructions, by their fields."""
        self.messages: list[Raw] = []
        if self._has(api.list_field):
            listed = self.fields[api.list_field]
            self.messages = [listed] if _starts_with(listed, b'"') else _split_list(listed)
        in_prompt = (*api.head_fields, api.list_field)
        self.options: dict[str, Any] = {
            name: decode(value) for name, value in self.fields.items() if name not in in_prompt and self._has(name)
        }
        """Every other field that is not null."""
        self.options_bytes = sum(len(self.fields[name]) for name in self.options)
        self.model_id: str = self.options.get("model", "")
        if not (isinstance(self.model_id, str) and 0 < len(self.model_id) <= 200):
            raise ValueError("it names no model")
        for name in (*api.limit_fields, "n"):
            if type(count := self.options.get(name, 0)) is not int or count < 0:
                raise ValueError(f"{name} is not a whole number")
        limits = [self.options[name] for name in api.limit_fields if name in self.options]
        self.output_limit: int | None = max(limits, default=None)
        self.choices: int = self.options.get("n") or 1
        """How many replies it asks for. Each may use the whole output limit."""

    def option(self, name: str) -> dict[str, Any]:
        """An option that is an object; empty if it is anything else."""
        value = self.options.get(name)
        return value if isinstance(value, dict) else {}

    def drop_repeated_fields(self) -> None:
        """Keep only the last of the fields that share a name, so that the provider reads the one that we did."""
        self.raw = encode(self.fields)

    def _has(self, name: str) -> bool:
        return name in self.fields and not _starts_with(self.fields[name], b"n")


def with_marker(raw: Raw, *, field: str | None, slot: int, marker: Mapping[str, Any], text_type: str) -> Raw:
    """An item with a marker on one of its parts. They are under `field`, or else the item is itself their list."""
    if field is not None:
        fields = _split_object(raw)
        fields[field] = with_marker(fields[field], field=None, slot=slot, marker=marker, text_type=text_type)
        return Raw(encode(fields))
    if _starts_with(raw, b'"'):  # A string has no place for a marker, and providers read it as one text part.
        return Raw(encode([{"type": text_type, "text": raw, **marker}]))
    parts: list[Any] = _split_list(raw)
    parts[slot] = {**_split_object(parts[slot]), **marker}
    return Raw(encode(parts))


def without_markers(raw: Raw) -> Raw:
    """An item with no markers on its parts. Tools' arguments and schemas keep any field that is named like one."""
    if _starts_with(raw, b"["):
        return Raw(encode([without_markers(part) for part in _split_list(raw)]))
    if not _starts_with(raw, b"{"):
        return raw
    kept = {
        name: without_markers(value) if name in ("content", "output") else value
        for name, value in _split_object(raw).items()
        if name not in MARKER_FIELDS
    }
    return Raw(encode(kept))


def _starts_with(raw: Raw, byte: bytes) -> bool:
    return memoryview(raw)[:1] == byte
