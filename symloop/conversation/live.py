"""What this process keeps beside a session object for as long as that object lives. None of it is stored."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from symloop.cache import Planner
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.inbox import Inbox
from symloop.errors import SessionError
from symloop.metering import KeepAlive
from symloop.reporting import StreamReader
from symloop.session import Record, Session
from symloop.store import SessionKey, Store


@dataclass(slots=True)
class LiveSession:
    """The working state of one session. Whatever refers back to the session is cleared when its use ends."""

    encoded: EncodedRequest | None = None
    planner: Planner | None = None
    """Like `encoded`, it can be rebuilt from the session's log."""
    first_head: tuple[object, EncodedRequest] | None = None
    """The head of an epoch that holds changes to it, with what it was encoded from."""
    uid: str | None = None
    """The store's name for this session, which differs from that of a deleted session with the same id."""
    saved_records: int = 0
    times_kept_open: int = 0
    keep_alive: KeepAlive | None = None
    inbox: Inbox = field(default_factory=Inbox)
    measured: tuple[list[Record] | None, int, int] = (None, 0, 0)
    """A log, how many of its records have been measured, and their size in bytes."""
    _reader: StreamReader | None = None
    last_writer_done: Future[None] | None = None
    """Writers form a queue, in which each waits for the one before it."""

    @contextmanager
    def running(self, reader: StreamReader | None, *, is_kept_open: bool) -> Iterator[None]:
        """While a run is under way: remember who reads it, and take messages for it."""
        self._reader = reader
        self.times_kept_open += is_kept_open  # The strategy should know already that it can count on keep-alives.
        self.inbox.open()
        try:
            yield
        finally:
            self.inbox.take(close=True)
            self.times_kept_open -= is_kept_open
            self._reader = None

    def end_abandoned_stream(self, task: asyncio.Task[Any] | None) -> None:
        """`task` wants the session. If it was reading the run that has it, it has stopped, and would wait for ever."""
        if self._reader and self._reader.task is task:
            self._reader.release(has_left=True)

    async def stop_keeping_alive(self, *, at_once: bool = False) -> None:
        """End the keep-alive that runs between turns, if there is one."""
        if keep_alive := self.keep_alive:
            self.keep_alive = None
            await keep_alive.stop(at_once=at_once)


_lock = threading.Lock()
_live: WeakKeyDictionary[Session, LiveSession] = WeakKeyDictionary()
_retained: WeakKeyDictionary[Session | Store, dict[SessionKey, object]] = WeakKeyDictionary()


def live(session: Session) -> LiveSession:
    """The session's working state."""
    with _lock:
        return _live.get(session) or _live.setdefault(session, LiveSession())


def key_of(session: Session) -> SessionKey:
    """The session's key in a store."""
    return SessionKey(session.user or "", session.id)


def retain(value: object, session: Session, store: Store) -> None:
    """Keep `value` from being collected while this process can resume the session. It replaces any earlier one."""
    # The memory store can keep a session after its object has gone.
    owner = store if session.stored and not store.durable else session
    with _lock:
        _retained.setdefault(owner, {})[key_of(session)] = value


def drop_retained(store: Store, is_meant: Callable[[SessionKey], bool]) -> None:
    """Let go of what was retained for sessions that are deleted."""
    with _lock:
        retained = _retained.get(store, {})
        for key in list(filter(is_meant, retained)):
            del retained[key]


@asynccontextmanager
async def exclusively(session: Session, wait_s: float) -> AsyncIterator[None]:
    """A fair lock on the session object. Unlike asyncio's, it can be shared by runs on different event loops."""
    state, done = live(session), Future[None]()
    done.set_running_or_notify_cancel()  # Those behind us cannot cancel it by giving up.
    with _lock:
        ahead, state.last_writer_done = state.last_writer_done, done
    try:
        if ahead and not ahead.done() and not (await asyncio.wait([asyncio.wrap_future(ahead)], timeout=wait_s))[0]:
            raise SessionError(f"Session {session.id!r} is still in use by another run after {wait_s:g} s.")
        yield
    finally:
        if ahead:
            ahead.add_done_callback(lambda _: done.set_result(None))
        else:
            done.set_result(None)
