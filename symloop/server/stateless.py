"""Conversations without a session id, whose client sends the whole history each time.

To place markers and size a hold, we need to know the conversation's previous request. A process remembers the session
under a digest of what the client has seen. For other replicas, and for a restart, the store keeps a bookmark: the
planner's state after that request, without any of its text.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from symloop.conversation import GENERATED, session_bytes
from symloop.errors import StoreError
from symloop.messages import Message, json_bytes
from symloop.server.client_request import ClientReply, ClientRequest
from symloop.server.history import ConversationDigest, as_records
from symloop.server.problems import Problem
from symloop.session import Epoch, Record, Session, Step, decode, encode
from symloop.store import Store

MAX_RECENT_BYTES = 128 * 2**20
RECENT_FOR_S = 3600
_MAX_REPLY_KEYS = 10_000


class _Recent(NamedTuple):
    session: Session
    size: int


class RecentSessions:
    """The sessions that this process has lately answered, bounded in bytes."""

    def __init__(self) -> None:
        self._sessions: TTLCache[bytes, _Recent] = TTLCache(
            MAX_RECENT_BYTES, RECENT_FOR_S, getsizeof=attrgetter("size")
        )
        self._keys_by_reply: LRUCache[bytes, bytes] = LRUCache(_MAX_REPLY_KEYS)

    def put(self, session: Session, *, key: bytes, reply_key: bytes) -> None:
        """Remember a session, unless it is larger than all that may be kept."""
        if (size := session_bytes(session)) <= MAX_RECENT_BYTES:
            self._sessions[key] = _Recent(session, size)
            self._keys_by_reply[reply_key] = key

    def take(self, key: bytes) -> Session | None:
        """Remove and return a session, so that a second request with the same history gets a session of its own."""
        found = self._sessions.pop(key, None)
        return found.session if found else None

    def ending_in(self, reply_key: bytes) -> Session | None:
        """The latest session whose last reply is this one, whatever came before it."""
        found = self._sessions.get(self._keys_by_reply.get(reply_key, b""))
        return found.session if found else None

    def forget_user(self, user: str) -> None:
        """Drop a user's sessions."""
        for key in [key for key, found in self._sessions.items() if found.session.user == user]:
            self._sessions.pop(key, None)


class StatelessConversation:
    """Finds the session that one request continues, and remembers it for the next request."""

    def __init__(self, request: ClientRequest, *, user: str, recent: RecentSessions, store: Store) -> None:
        self._recent, self._store, self._user, self._request = recent, store, user, request
        self._new = request.new_input.messages
        self._system = json_bytes(request.system)
        self._digest = ConversationDigest(user, request.agent)
        self._last_request = self._digest.add(request.history[:-1])
        self._last_reply = self._digest.add(request.history[-1:])
        self._this_request = self._digest.add(self._new)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Session]:
        """The session, with all of the request in it except the user's new blocks."""
        request = self._request
        if request.new_input.results and not request.history:
            raise Problem(400, "messages: Tool results need the calls before them, or an X-Session-Id.")
        recent = self._recent.take(self._key(self._last_reply)) if request.history else None
        as_found = list(recent.log) if recent else []
        session = recent or await self._new_session()
        session.extend(as_records(request.history_with_results[len(request.history) if recent else 0 :]))
        self._start = session.length
        try:
            yield session
        except BaseException:
            if recent:  # The client will retry with the same history, so put the session back as it was.
                restored = Session(recent.id, recent.user)
                restored.extend(as_found)
                self._keep(restored, history_digest=self._last_reply, reply=request.history[-1])
            raise

    async def remember(self, reply: ClientReply) -> None:
        """Keep the session in memory, and a bookmark in the store, under the history that the client now has."""
        session = reply.result.session
        if reply.text or reply.calls:
            self._keep(session, history_digest=self._digest.add([reply.message]), reply=reply.message)
        # The run's first call is the one whose request the client's next one extends.
        records = session.log[self._start - session.start :] if session.start <= self._start else []
        step = next((record for record in records if isinstance(record, Step)), None)
        is_clients_own = step and step.messages == len(self._request.history) + len(self._new)
        if step and is_clients_own and session.epoch and self._store.durable:
            saved = [encode(record).decode() for record in _without_text(session.epoch, step)]
            bookmark = {"request": self._this_request.hex(), "session": session.id, "records": saved}
            with suppress(StoreError):  # Losing a bookmark costs a cache miss. Failing would lose a paid reply.
                await self._store.update_document(self._slot(self._this_request), lambda _: bookmark)

    async def _new_session(self) -> Session:
        """A session with no messages, which knows of the conversation's previous request if we do."""
        session_id, records = GENERATED + os.urandom(12).hex(), list[Record]()
        if history := self._request.history:
            (bookmark,) = await self._store.get_documents(self._slot(self._last_request))
            if bookmark and bookmark["request"] == self._last_request.hex():
                session_id, records = bookmark["session"], [decode(record.encode()) for record in bookmark["records"]]
            # The client has changed its system text or an earlier message, and the planner will report that as a miss.
            elif (last := self._recent.ending_in(self._reply_key(history[-1]))) and last.epoch and last.last_step:
                records = _without_text(last.epoch, last.last_step)
        session = Session(session_id, self._user)
        session.extend(records)
        return session

    def _keep(self, session: Session, *, history_digest: bytes, reply: Message) -> None:
        self._recent.put(session, key=self._key(history_digest), reply_key=self._reply_key(reply))

    def _key(self, history_digest: bytes) -> bytes:
        """What the model did out of the client's sight is reused only under the same system text."""
        return hashlib.sha256(history_digest + self._system).digest()

    def _reply_key(self, reply: Message) -> bytes:
        return ConversationDigest(self._user, self._request.agent).add([reply])

    def _slot(self, digest: bytes) -> tuple[str, ...]:
        """Each user has 256 slots, so that bookmarks need no clearing up."""
        return ("user", self._user, "bookmark", str(digest[0]))


def _without_text(epoch: Epoch, step: Step) -> list[Record]:
    """What the planner needs to know of a request. An epoch's `head` is the client's system text and tools."""
    return [replace(epoch, head=None), step]
