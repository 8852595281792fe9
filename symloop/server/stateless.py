"""Conversations without a session id, whose client sends the whole history each time.

To place markers and size a hold, we need to know the conversation's previous request. A process remembers the session
under a digest of what the client has seen. For other replicas, and for a restart, the store keeps a bookmark: the
planner's state after that request, without any of its text.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cachetools import TTLCache

from symloop.agent import Agent
from symloop.conversation import GENERATED
from symloop.errors import StoreError
from symloop.messages import Block, Media, Text, ToolCall, ToolResult
from symloop.server.client_request import ClientReply, ClientRequest
from symloop.server.history import ConversationDigest, as_records
from symloop.server.problems import Problem
from symloop.session import Session, Step, decode, encode
from symloop.store import Store

MAX_RECENT_BYTES = 256 * 2**20
RECENT_FOR_S = 3600
_SESSION_OVERHEAD_BYTES = 32 * 2**10
_BLOCK_OVERHEAD_BYTES = 500


def recent_sessions() -> TTLCache[bytes, Session]:
    """A cache of sessions by the digest of their history, bounded in bytes."""
    return TTLCache(MAX_RECENT_BYTES, RECENT_FOR_S, getsizeof=_size)


class StatelessConversation:
    """Finds the session that one request continues, and remembers it for the next request."""

    def __init__(self, request: ClientRequest, *, user: str, recent: TTLCache[bytes, Session], store: Store) -> None:
        self._recent, self._store, self._user, self._request = recent, store, user, request
        self._new = request.new_input.messages
        self._digest = ConversationDigest(user, request.agent, request.system)
        self._last_request = self._digest.add(request.history[:-1])
        self._last_reply = self._digest.add(request.history[-1:])
        self._this_request = self._digest.add(self._new)

    @asynccontextmanager
    async def open(self, agent: Agent) -> AsyncIterator[Session]:
        """The session, with all of the request in it except the user's new blocks."""
        request = self._request
        if request.new_input.results and not request.history:
            raise Problem(400, "messages: Tool results need the calls before them, or an X-Session-Id.")
        # Taken out, so that a second request with the same history is a branch with a session of its own.
        recent = self._recent.pop(self._last_reply, None)
        as_found = list(recent.log) if recent else []
        session = recent or await self._from_bookmark()
        missing = request.history_with_results[len(request.history) if recent else 0 :]
        session.extend(as_records(missing, agent.max_tool_output_chars))
        self._start = session.length
        try:
            yield session
        except BaseException:
            if recent:  # The client will retry with the same history, so put the session back as it was.
                restored = Session(recent.id, recent.user)
                restored.extend(as_found)
                self._recent[self._last_reply] = restored
            raise

    async def remember(self, reply: ClientReply) -> None:
        """Keep the session in memory, and a bookmark in the store, under the history that the client now has."""
        session = reply.result.session
        if reply.text or reply.calls:
            self._recent[self._digest.add([reply.message])] = session
        # The run's first call is the one whose request the client's next one extends.
        records = session.log[self._start - session.start :] if session.start <= self._start else []
        step = next((record for record in records if isinstance(record, Step)), None)
        is_clients_own = step and step.messages == len(self._request.history) + len(self._new)
        if step and is_clients_own and session.epoch and self._store.durable:
            saved = [encode(record).decode() for record in (session.epoch, step)]
            bookmark = {"request": self._this_request.hex(), "session": session.id, "records": saved}
            with suppress(StoreError):  # Losing a bookmark costs a cache miss. Failing would lose a paid reply.
                await self._store.update_document(self._slot(self._this_request), lambda _: bookmark)

    async def _from_bookmark(self) -> Session:
        if self._request.history:
            (bookmark,) = await self._store.get_documents(self._slot(self._last_request))
            if bookmark and bookmark["request"] == self._last_request.hex():
                session = Session(bookmark["session"], self._user)
                session.extend(decode(record.encode()) for record in bookmark["records"])
                return session
        return Session(GENERATED + os.urandom(12).hex(), self._user)

    def _slot(self, digest: bytes) -> tuple[str, ...]:
        """Each user has 256 slots, so that bookmarks need no clearing up."""
        return ("bookmark", self._user, str(digest[0]))


def _size(session: Session) -> int:
    """Roughly. Each block is kept twice: as it came, and as it is sent."""
    blocks = [block for message in session.messages for block in message.blocks]
    return min(_SESSION_OVERHEAD_BYTES + 2 * sum(map(_block_bytes, blocks)), MAX_RECENT_BYTES)


def _block_bytes(block: Block) -> int:
    match block:
        case Text():
            return len(block.text) + _BLOCK_OVERHEAD_BYTES
        case Media():
            return len(block.data)
        case ToolCall():
            return len(block.arguments_json) + _BLOCK_OVERHEAD_BYTES
        case ToolResult():
            return len(block.uncut or "") + sum(map(_block_bytes, block.content))
    return len(block.native)
