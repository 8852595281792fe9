"""Exclusive use of a session, and saving what is added to it."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from symloop.cache import Planner
from symloop.errors import SessionError
from symloop.runtime.streaming import Consumer
from symloop.session import Compaction, Session, Step, decode, encode
from symloop.store import Append, Lease, SessionKey, Store

if TYPE_CHECKING:
    from symloop.runtime.keep_alive import KeepAlive
    from symloop.runtime.prompt import Prompt

_queue_lock = threading.Lock()


@dataclass
class Working:
    """What the runtime keeps beside a live session. The prompt and planner can be rebuilt from its log."""

    prompt: Prompt | None = None
    planner: Planner | None = None
    uid: str | None = None
    saved: int = 0
    holders: int = 0
    keep_alive: KeepAlive | None = None
    consumer: Consumer | None = None
    """Of the latest run, if it was streamed."""
    last_in_line: Future[None] | None = None


def working(session: Session) -> Working:
    with _queue_lock:
        state: Working = session.working or Working()
        session.working = state
    return state


def key_of(session: Session) -> SessionKey:
    return SessionKey(session.user or "", session.id)


class Journal:
    def __init__(self, session: Session, store: Store, lease: Lease | None) -> None:
        self.session = session
        self.working = working(session)
        self._store = store
        self._lease = lease
        self._saving = asyncio.Lock()

    @property
    def planner(self) -> Planner:
        if self.working.planner is None:
            snapshots = [record.planner for record in self.session.log if isinstance(record, Step | Compaction)]
            self.working.planner = Planner.restore(snapshots) if snapshots else Planner()
        return self.working.planner

    def unsaved(self) -> Append | None:
        session, saved = self.session, self.working.saved
        if self._lease is None or saved == session.length:
            return None
        records = session.log[saved - session.start :]
        checkpoints = [saved + index for index, record in enumerate(records) if isinstance(record, Compaction)]
        return Append(self._lease, saved, [encode(record) for record in records], max(checkpoints, default=None))

    def mark_saved(self, append: Append | None) -> None:
        if append:
            self.working.saved = max(self.working.saved, append.at + len(append.records))

    async def save(self) -> None:
        if self._lease:
            async with self._saving:  # Results that finish during a write share the next one.
                if append := self.unsaved():
                    await self._store.append(append)
                    self.mark_saved(append)


@asynccontextmanager
async def writing(session: Session, store: Store, *, agent: str, create: bool, wait_s: float) -> AsyncIterator[Journal]:
    """Be the session's only writer, with all that others have added loaded."""
    state = working(session)
    async with _turn(session, wait_s):
        if not session.stored:
            yield Journal(session, store, None)
            return
        # After a failed save the object is ahead of the store, and the store is right.
        known = (state.uid, state.saved) if state.uid and state.saved == session.length else None
        lease = await store.open_session(key_of(session), agent=agent, create=create, known=known, wait_s=wait_s)
        journal, last = Journal(session, store, lease), None
        try:
            _catch_up(session, lease, is_continuation=known == (lease.uid, lease.start))
            try:
                yield journal
            finally:
                last = journal.unsaved()
        finally:
            await store.close_session(lease, last)
            journal.mark_saved(last)


def _catch_up(session: Session, lease: Lease, *, is_continuation: bool) -> None:
    state = working(session)
    if lease.records or not is_continuation:
        state.prompt = state.planner = state.uid = None
    if not is_continuation:
        session.reset(lease.start)
    session.extend(map(decode, lease.records))
    state.uid, state.saved, session.may_be_new = lease.uid, session.length, False


@asynccontextmanager
async def _turn(session: Session, wait_s: float) -> AsyncIterator[None]:
    """A fair lock on the session object, which runs on any thread's event loop may share."""
    state, mine = working(session), Future[None]()
    mine.set_running_or_notify_cancel()  # Those behind us cannot cancel it by giving up.
    with _queue_lock:
        ahead, state.last_in_line = state.last_in_line, mine
    try:
        if ahead and not ahead.done() and not (await asyncio.wait([asyncio.wrap_future(ahead)], timeout=wait_s))[0]:
            raise SessionError(f"Session {session.id!r} is still in use by another run after {wait_s:g} s.")
        yield
    finally:
        if ahead:
            ahead.add_done_callback(lambda _: mine.set_result(None))
        else:
            mine.set_result(None)
