"""The trace format: one conversation a line, with sizes and times but no text."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

from symloop.cache import WaitKind
from symloop.errors import SymloopError
from symloop.models import BlockKind

UNKNOWN_GAP_S = 5.0

_KINDS = ("user", "text", "thinking", "tool_use", "tool_result", "other")
_MAX_NUMBER = 10**9
# In the year 5138. A time above it is in milliseconds, by mistake.
_MAX_TIME = 10**11


class TraceError(SymloopError, ValueError):
    """A trace that cannot be read."""


class ObservedTokens(NamedTuple):
    """How the provider really billed one request's input."""

    uncached: int
    short_write: int
    long_write: int
    read: int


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
    id: str = ""
    """Steps with the same id are one request, which is billed once."""
    block_ids: tuple[str | None, ...] = ()
    """For each appended block, a name for the messages up to it, where other conversations may have the same."""
    observed: ObservedTokens | None = None
    keep_alives: tuple[ObservedTokens, ...] = ()
    """Those that were really sent after it. They count in the observed bill alone."""


class Conversation(NamedTuple):
    """One line of a trace."""

    tools_tokens: int
    system_tokens: int
    steps: tuple[Step, ...]
    id: str = ""
    model: str = ""
    agent: str = ""
    """A strategy learns apart for each agent."""
    subagent: bool = False
    """Whether another agent called it, so that no person is ever waited for."""
    started_at: float | None = None
    """Of the first request, in seconds since 1970."""
    prefix_id: str = ""
    """Conversations with the same one have the same tools and instructions."""
    tools_id: str = ""
    layers: tuple[tuple[int, str], ...] = ()
    """The instructions in layers, each with its tokens and an id. It replaces `system_tokens`."""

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
        tools, system = (whole_number(record.get(name), name) for name in ("tools_tokens", "system_tokens"))
        started_at = record.get("started_at")
        if started_at is not None and (type(started_at) not in (int, float) or not 0 <= started_at <= _MAX_TIME):
            raise TraceError(f"started_at is {reprlib.repr(started_at)}; it must be null, or seconds since 1970")
        return cls(
            tools_tokens=tools,
            system_tokens=system,
            steps=tuple(steps),
            id=_name(record, "id"),
            model=_name(record, "model"),
            agent=_name(record, "agent"),
            subagent=record.get("subagent") is True,
            started_at=started_at,
            prefix_id=_name(record, "prefix_id"),
            tools_id=_name(record, "tools_id"),
            layers=tuple(map(_layer, _list(record, "layers"))),
        )


class Traffic(list[Conversation]):
    """Conversations that were read from files."""

    damaged_lines = 0
    """How many lines of logs had to be skipped."""


def read_traces(
    path: str | os.PathLike[str], progress: Callable[[float], None] | None = None
) -> Iterator[Conversation]:
    """The file's conversations, read as they are needed. `progress` gets the fraction done after each."""
    with open_lines(path) as lines:
        size, done = os.fstat(lines.fileno()).st_size, 0
        for number, line in enumerate(lines, 1):
            done += len(line)
            if line.strip():
                yield _conversation(line, f"{path}, line {number}")
                if progress and size:
                    progress(min(1.0, done / size))


@contextmanager
def open_lines(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open a trace or a log. A failure to read it becomes a `TraceError`."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as lines:
            yield lines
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
    keep, after = whole_number(fields.get("keep"), "keep"), fields.get("after")
    if keep > blocks_before:
        raise TraceError(f"keep is {keep}, but the request before it has {blocks_before} blocks")
    if after not in ("tool", "user"):
        raise TraceError(f'after is {reprlib.repr(after)}; it must be "tool" or "user"')
    if not keep and not fields["append"]:
        raise TraceError("the request has no messages")
    block_ids = tuple(str(each) if each else None for each in _list(fields, "block_ids"))
    if block_ids and len(block_ids) != len(fields["append"]):
        raise TraceError(f"block_ids has {len(block_ids)} items, and must have one for each block of append")
    return Step(
        append=tuple(map(_block, fields["append"])),
        keep=keep,
        gap_s=_seconds(fields, "gap_s", UNKNOWN_GAP_S),
        after=after,
        api_s=_seconds(fields, "api_s", 0.0),
        prefix_changed=bool(fields.get("prefix_changed")),
        model_changed=bool(fields.get("model_changed")),
        id=_name(fields, "request_id"),
        block_ids=block_ids,
        observed=None if fields.get("observed") is None else _observed(fields["observed"]),
        keep_alives=tuple(map(_observed, _list(fields, "keep_alives"))),
    )


def _observed(counts: Any) -> ObservedTokens:
    if not isinstance(counts, list | tuple) or len(counts) != len(ObservedTokens._fields):
        raise TraceError(f"the usage {reprlib.repr(counts)} must be [uncached, short write, long write, read]")
    return ObservedTokens(*[whole_number(count, "an observed count") for count in counts])


def _layer(fields: Any) -> tuple[int, str]:
    if not isinstance(fields, Mapping):
        raise TraceError(f'the layer {reprlib.repr(fields)} must be an object with "tokens" and "id"')
    return whole_number(fields.get("tokens"), "a layer's size"), _name(fields, "id")


def _name(fields: Mapping[str, Any], key: str) -> str:
    return "" if fields.get(key) is None else str(fields[key])


def _list(fields: Mapping[str, Any], key: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(items := fields.get(key) or (), list | tuple):
        raise TraceError(f"{key} is {reprlib.repr(items)}; it must be a list")
    return items


def _block(pair: Any) -> tuple[BlockKind, int]:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] not in _KINDS:
        raise TraceError(f"the block {reprlib.repr(pair)} must be [kind, tokens], where kind is {', '.join(_KINDS)}")
    return pair[0], whole_number(pair[1], "a block's size")


def whole_number(value: Any, name: str) -> int:
    """The value as a count. Raises `TraceError`, with its `name`, if it is none."""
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
