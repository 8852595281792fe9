"""Tool calls in a form that providers take back, whatever the model wrote.

A call stays in the history, so one that a provider refuses would fail every later request.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from symloop.messages import Block, ToolCall, clean, json_bytes, to_json


def _finite_or_text(number: str) -> float | str:
    return value if math.isfinite(value := float(number)) else number


parse_json = json.JSONDecoder(parse_float=_finite_or_text, parse_constant=str).decode
"""Parse JSON text. A number that could not be written as JSON again, such as `1e999` or `NaN`, stays text."""


def tool_call(call_id: object, name: object, arguments: object, native: str | None) -> ToolCall:
    """A call from a reply. Broken JSON is kept as written, so that the model is told what is wrong with it."""
    written = arguments if isinstance(arguments, str) else to_json(arguments or {})
    return ToolCall(
        clean(str(call_id or "")), clean(str(name or "")), clean(written) if written.strip() else "{}", native
    )


def with_new_ids(blocks: Iterable[Block], used: Container[str], *, within_reply: bool = True) -> tuple[Block, ...]:
    """The blocks, with a new id for each call whose own is missing or `used`, or, if `within_reply`, repeated.

    Results, approvals and other providers all need an id that is unique.
    """
    distinct, seen = [], {""}
    for block in blocks:
        if isinstance(block, ToolCall):
            if block.id in seen or block.id in used:
                block = replace(block, id=os.urandom(5).hex()[:9])  # The one length that Mistral accepts.
            if within_reply:
                seen.add(block.id)
        distinct.append(block)
    return tuple(distinct)


def nine_character_id(call_id: str) -> str:
    """A call's id as Mistral's models accept it."""
    return call_id if re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else hashlib.sha256(json_bytes(call_id)).hexdigest()[:9]


def portable_name(name: str) -> str:
    """A tool's name as every provider accepts it. A model can invent any name, such as `functions.search`."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "unnamed"


def arguments_object(call: ToolCall) -> dict[str, Any]:
    """The arguments as an object that can be written as valid JSON; empty if the model wrote no object."""
    try:
        parsed = parse_json(call.arguments_json)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def arguments_text(call: ToolCall) -> str:
    """The arguments as written, if they are a valid object. Many servers parse the arguments in the history."""
    valid = arguments_object(call)
    return call.arguments_json if valid and valid == call.arguments else to_json(valid)
