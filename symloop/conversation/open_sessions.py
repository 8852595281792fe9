"""The sessions that `keep_open=True` keeps open between runs, so that their cache entries are kept alive.

The bounds are for the whole process. Past one, the session that was used longest ago is closed. That can cost its next
turn a cache write, and nothing else.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from symloop.cache.waits import IDLE_LIMIT_S
from symloop.clock import Clock, Timer
from symloop.conversation.live import key_of, live
from symloop.conversation.memory import session_bytes
from symloop.session import Session, Step
from symloop.store import SessionKey, Store

MAX_OPEN = 1000
MAX_OPEN_PER_USER = 100
MAX_OPEN_BYTES = 256 * 2**20

_Key = tuple[Store, SessionKey]


class _Entry(NamedTuple):
    session: Session
    size_bytes: int
    expiry: Timer


class OpenSessions:
    """Each session in here counts as kept open once. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[_Key, _Entry] = {}
        """In order of use, the least recent first."""
        self._total_bytes = 0

    async def add(self, session: Session, store: Store, clock: Clock) -> None:
        """Keep a session open from now until nobody has used it for `IDLE_LIMIT_S`."""
        key = (store, key_of(session))
        live(session).times_kept_open += 1
        expiry = clock.call_later(IDLE_LIMIT_S, partial(self._close_keys, [key]))
        with self._lock:
            closing = self._remove([key])
            entry = self._entries[key] = _Entry(session, session_bytes(session), expiry)
            self._total_bytes += entry.size_bytes
            if entry.size_bytes > MAX_OPEN_BYTES // 4:  # It would push out too many others.
                closing += self._remove([key])
            if session.user and not closing:
                users_own = [other for other in self._entries if other[1].owner == session.user and other[0] is store]
                closing += self._remove(users_own[:-MAX_OPEN_PER_USER])
            while len(self._entries) > MAX_OPEN or self._total_bytes > MAX_OPEN_BYTES:
                closing += self._remove([next(iter(self._entries))])
        await _close(closing)

    async def continue_in(self, session: Session, store: Store) -> None:
        """If another object for this session is open, as after `Session.from_json`, take over from it.

        The keep-alives that were sent since the export are copied, so that the planner knows that the entry is alive.
        """
        key = (store, key_of(session))
        if (entry := self._entries.get(key)) is None or (earlier := entry.session) is session:
            return
        await self._close_keys([key])
        ours, theirs = session.last_step, earlier.last_step
        if session.stored or not (ours and theirs) or _identity(ours) != _identity(theirs):
            return
        known_until = session.steps[-1].started_at
        session.extend([step for step in earlier.steps if step.started_at > known_until])
        live(session).planner = None

    async def close(self, store: Store, is_meant: Callable[[SessionKey], bool]) -> None:
        """Stop keeping these sessions of a store open."""
        with self._lock:
            keys = [key for key in self._entries if key[0] is store and is_meant(key[1])]
        await self._close_keys(keys)

    async def _close_keys(self, keys: list[_Key]) -> None:
        with self._lock:
            closing = self._remove(keys)
        await _close(closing)

    def _remove(self, keys: list[_Key]) -> list[_Entry]:
        removed = [self._entries.pop(key) for key in keys if key in self._entries]
        for entry in removed:
            entry.expiry.cancel()
            self._total_bytes -= entry.size_bytes
            live(entry.session).times_kept_open -= 1
        return removed


def _identity(step: Step) -> tuple[float, str]:
    return step.started_at, step.fingerprint


async def _close(entries: list[_Entry]) -> None:
    for entry in entries:
        if not (state := live(entry.session)).times_kept_open:
            await state.stop_keeping_alive()


open_sessions = OpenSessions()
