"""The trace format: one conversation a line, with sizes and times but no text."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from symloop.cache import WaitKind
from symloop.errors import SymloopError
from symloop.models import BlockKind

UNKNOWN_GAP_S = 5.0

_KINDS = ("user", "text", "thinking", "tool_use", "tool_result", "other")
_MAX_NUMBER = 10**9


class TraceError(SymloopError, ValueError):
    """A trace that cannot be read."""


class Step(NamedTuple):
    """One request: the first `keep` message blocks of the one before it, then `append`."""

    append: tuple[tuple[BlockKind, int], ...]
    keep: int = 0
    gap_s: float = UNKNOWN_GAP_S
    """Since the start of the request before it."""
    after: WaitKind = "user"
    api_s: float = 0.0
    prefix_changed: bool = False
    model_changed: bool = False


class Conversation(NamedTuple):
    tools_tokens: int
    system_tokens: int
    steps: tuple[Step, ...]

    @classmethod
    def from_json(cls, record: object) -> Conversation:
        """From one parsed line. Fields that do not affect the bill are ignored."""
        if not isinstance(record, Mapping) or not isinstance(record.get("steps"), list | tuple):
            raise TraceError('a conversation must be an object with a list of "steps"')
        steps: list[Step] = []
        for number, fields in enumerate(record["steps"], 1):
            try:
                steps.append(_step(fields, steps[-1].keep + len(steps[-1].append) if steps else 0))
            except TraceError as error:
                raise TraceError(f"step {number}: {error}") from None
        tools, system = (_count(record.get(name), name) for name in ("tools_tokens", "system_tokens"))
        return cls(tools, system, tuple(steps))


def read_traces(
    path: str | os.PathLike[str], progress: Callable[[float], None] | None = None
) -> Iterator[Conversation]:
    """The file's conversations, read as they are needed. `progress` gets the fraction done after each."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as lines:
            size, done = os.fstat(lines.fileno()).st_size, 0
            for number, line in enumerate(lines, 1):
                done += len(line)
                if line.strip():
                    yield _conversation(line, f"{path}, line {number}")
                    if progress and size:
                        progress(min(1.0, done / size))
    except OSError as error:
        raise TraceError(f"{path} cannot be read: {error.strerror}.") from None


def _conversation(line: str, where: str) -> Conversation:
    try:
        return Conversation.from_json(json.loads(line))
    except TraceError as error:
        raise TraceError(f"{where}: {error}.") from None
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise TraceError(f"{where}: not JSON ({problem}). A trace is UTF-8 text with one JSON object a line.") from None


def _step(fields: object, blocks_before: int) -> Step:
    if not isinstance(fields, Mapping) or not isinstance(fields.get("append"), list | tuple):
        raise TraceError('a step must be an object with a list called "append"')
    keep, after = _count(fields.get("keep"), "keep"), fields.get("after")
    if keep > blocks_before:
        raise TraceError(f"keep is {keep}, but the request before it has {blocks_before} blocks")
    if after not in ("tool", "user"):
        raise TraceError(f'after is {reprlib.repr(after)}; it must be "tool" or "user"')
    if not keep and not fields["append"]:
        raise TraceError("the request has no messages")
    return Step(
        tuple(map(_block, fields["append"])),
        keep,
        _seconds(fields, "gap_s", UNKNOWN_GAP_S),
        after,
        _seconds(fields, "api_s", 0.0),
        bool(fields.get("prefix_changed")),
        bool(fields.get("model_changed")),
    )


def _block(pair: Any) -> tuple[BlockKind, int]:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] not in _KINDS:
        raise TraceError(f"the block {reprlib.repr(pair)} must be [kind, tokens], where kind is {', '.join(_KINDS)}")
    return pair[0], _count(pair[1], "a block's size")


def _count(value: Any, name: str) -> int:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_NUMBER or value % 1:  # Data frames write 7 as 7.0.
        raise TraceError(f"{name} is {reprlib.repr(value)}; it must be a whole number from 0 to {_MAX_NUMBER}")
    return int(value)


def _seconds(fields: Mapping[str, Any], name: str, unknown: float) -> float:
    value = fields.get(name)
    if value is None:
        return unknown
    if type(value) not in (int, float) or not 0 <= value <= _MAX_NUMBER:
        raise TraceError(f"{name} is {reprlib.repr(value)}; it must be null, or seconds from 0 to {_MAX_NUMBER}")
    return float(value)
