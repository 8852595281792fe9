"""Reading one of Claude Code's session logs. Only sizes, times and usage are kept, never text.

A log has a line for each block of a reply, and each such line repeats the whole request's usage, so lines are merged by
`message.id`. Lines form a tree through `parentUuid`: a rewind starts a branch, and a compaction starts a new root.
A sub-agent's lines are in a file of their own, or wrapped in its parent's `progress` lines.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from symloop.models import BlockKind
from symloop.replay.trace import ObservedTokens, whole_number

_REPLY_KINDS: dict[str, BlockKind] = {
    "text": "text",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "tool_use": "tool_use",
}
_MEDIA_CHARACTERS = 6000

Weighed = tuple[BlockKind, int]
"""A block's kind, and its length in characters."""


class ThreadKey(NamedTuple):
    """Names one conversation: a session's main thread, or one of its sub-agents."""

    session: str
    subagent: str


@dataclass(slots=True, kw_only=True)
class LoggedRequest:
    """One request and its reply."""

    id: str
    follows: str | None
    """The request whose reply comes last in its history, or None if that has no reply."""
    inputs: list[Weighed]
    """What came after that reply."""
    reply: list[Weighed] = field(default_factory=list)
    started_at: float
    """The log has no such time, so this is when its last input was logged."""
    ended_at: float
    model: str
    version: str
    observed: ObservedTokens


@dataclass(slots=True)
class _Thread:
    requests: dict[str, LoggedRequest] = field(default_factory=dict)
    last_request: str | None = None
    """The last request among the ancestors of the latest line."""
    inputs: dict[str | None, list[Weighed]] = field(default_factory=dict)
    """Those that no request has taken yet, by the request that they follow."""
    input_at: float | None = None


class ClaudeLog:
    """The requests in one file, by thread."""

    def __init__(self, lines: Iterable[str], name: str) -> None:
        self.damaged_lines = 0
        self._name = name
        self._threads: dict[ThreadKey, _Thread] = {}
        self._request_before: dict[str, str | None] = {}
        """For each line's uuid, the last request among it and its ancestors."""
        for line in lines:
            try:
                if not line.isspace():
                    self._read(json.loads(line))
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
                self.damaged_lines += 1

    @property
    def threads(self) -> dict[ThreadKey, dict[str, LoggedRequest]]:
        """The requests of each thread that made any, by id."""
        return {key: thread.requests for key, thread in self._threads.items() if thread.requests}

    def _read(self, line: Mapping[str, Any]) -> None:
        subagent = str(line.get("agentId") or self._name) if line.get("isSidechain") else ""
        key = ThreadKey(str(line.get("sessionId") or self._name), subagent)
        self._read_in_thread(key, line)
        if line.get("type") == "progress" and (data := line.get("data") or {}).get("type") == "agent_progress":
            subagent = str(data.get("agentId") or line.get("parentToolUseID"))
            self._read_in_thread(key._replace(subagent=subagent), data["message"])

    def _read_in_thread(self, key: ThreadKey, line: Mapping[str, Any]) -> None:
        uuid, kind = line.get("uuid"), line.get("type")
        if (thread := self._threads.get(key)) is None:
            thread = self._threads[key] = _Thread()
        if uuid in self._request_before:
            thread.last_request = self._request_before[uuid]
            return
        # A parent that is not known was damaged or is not in this file. The line before stands in for it.
        parent = line.get("parentUuid", "")
        follows = None if parent is None else self._request_before.get(parent, thread.last_request)
        if kind == "user":
            blocks, thread.input_at = _blocks(line["message"]["content"]), _time(line)
            weighed: list[Weighed] = [(_input_kind(block), _characters(block)) for block in blocks]
            thread.inputs.setdefault(follows, []).extend(weighed)
        elif kind == "assistant" and line["message"].get("model") != "<synthetic>":
            follows = _add_reply(thread, line, follows) or follows
        thread.last_request = follows
        if uuid:
            self._request_before[uuid] = follows


def _add_reply(thread: _Thread, line: Mapping[str, Any], follows: str | None) -> str | None:
    """Add one line of a reply to its request, and return that request's id, or None if nothing was billed."""
    message, at = line["message"], _time(line)
    reply = [(_REPLY_KINDS.get(block["type"], "other"), _characters(block)) for block in _blocks(message["content"])]
    if (request := thread.requests.get(message["id"])) is None:
        if not sum(observed := _observed(message["usage"])):
            return None
        request = thread.requests[message["id"]] = LoggedRequest(
            id=str(message["id"]),
            follows=follows,
            inputs=thread.inputs.pop(follows, []),
            started_at=min(at, thread.input_at or at),
            ended_at=at,
            model=str(message.get("model") or ""),
            version=str(line.get("version") or ""),
            observed=observed,
        )
        thread.input_at = None
    request.reply += reply
    request.ended_at = max(request.ended_at, at)
    return request.id


def _observed(usage: Mapping[str, Any]) -> ObservedTokens:
    def count(fields: Mapping[str, Any], name: str) -> int:
        return whole_number(fields.get(name) or 0, name)

    by_ttl = usage.get("cache_creation") or {}
    long, short = count(by_ttl, "ephemeral_1h_input_tokens"), count(by_ttl, "ephemeral_5m_input_tokens")
    return ObservedTokens(
        uncached=count(usage, "input_tokens"),
        short_write=max(short, count(usage, "cache_creation_input_tokens") - long),
        long_write=long,
        read=count(usage, "cache_read_input_tokens"),
    )


def _time(line: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(line["timestamp"]).timestamp()


def _blocks(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _input_kind(block: Mapping[str, Any]) -> BlockKind:
    return "tool_result" if block["type"] == "tool_result" else "user"


def _characters(block: Mapping[str, Any]) -> int:
    match block["type"]:
        case "image" | "document":
            return _MEDIA_CHARACTERS
        case "tool_result":
            return 1 + sum(map(_characters, _blocks(block.get("content"))))
        case "text" | "thinking" as kind:
            return 1 + len(block.get(kind) or block.get("signature") or "")
        case _:
            return len(json.dumps(block.get("input", block), ensure_ascii=False))
