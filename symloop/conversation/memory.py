"""How much memory a session takes, and the recently used ones that stay loaded within a bound."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from cachetools import LRUCache

from symloop.conversation.live import key_of, live
from symloop.messages import Media, Message, Opaque, Text, Thinking, ToolCall, ToolResult
from symloop.session import Compaction, Edited, Finished, Session, Step
from symloop.store import SessionKey, Store

MAX_LOADED_BYTES = 128 * 2**20
"""Stored sessions stay loaded between runs, with their encoded requests, up to this much. Others are read again."""

_SESSION_BYTES, _STEP_BYTES, _OBJECT_BYTES = 32 * 2**10, 2500, 300
# The tools and instructions are also kept as text, as pieces, and as the request that others are copied from.
_COPIES_OF_HEAD = 3


def session_bytes(session: Session) -> int:
    """About how much memory a session keeps alive: its log, its encoded request, and its tools and instructions."""
    state = live(session)
    log, counted, size = state.measured
    if log is not session.log:  # It was loaded anew, or shortened.
        counted = size = 0
    size += sum(map(_bytes_of, session.log[counted:]))
    state.measured = (session.log, len(session.log), size)
    encoded = state.encoded
    return _SESSION_BYTES + size + (encoded.size_bytes + _COPIES_OF_HEAD * encoded.head_bytes if encoded else 0)


def _bytes_of(value: object) -> int:
    parts: tuple[object, ...] = ()
    match value:
        case None:
            return 0
        case str() | bytes():
            return sys.getsizeof(value)
        case Step():
            return _STEP_BYTES
        case Message():
            parts = (*value.blocks, value.source)
        case Text() | Thinking():
            parts = (value.text, value.native)
        case ToolCall():
            parts = (value.arguments_json, value.native)
        case ToolResult():
            parts = (*value.content, value.uncut)
        case Media():
            parts = (value.data,)
        case Opaque():
            parts = (value.native,)
        case Finished():
            parts = (value.output_json,)
        case Edited():
            parts = tuple(block for replacement in value.replacements for block in replacement.blocks)
        case Compaction():
            parts = value.messages
    return _OBJECT_BYTES + sum(map(_bytes_of, parts))


_lock = threading.Lock()
_loaded: LRUCache[tuple[Store, SessionKey], Session] = LRUCache(MAX_LOADED_BYTES, getsizeof=session_bytes)


def keep_loaded(session: Session, store: Store) -> None:
    """Keep a stored session in memory for its next run, in place of those that were used longest ago."""
    key = (store, key_of(session))
    with _lock:
        _loaded.pop(key, None)
        if session.stored and session.length and session_bytes(session) <= MAX_LOADED_BYTES // 2:
            _loaded[key] = session


def unload(store: Store, is_meant: Callable[[SessionKey], bool]) -> None:
    """Stop keeping these sessions of a store in memory."""
    with _lock:
        for key in [key for key in _loaded if key[0] is store and is_meant(key[1])]:
            del _loaded[key]
