"""Conversations without a session id, whose client sends the whole history each time.

Placing markers and sizing holds need the last request's state. A process remembers the live session under a digest of
what the client has seen. For other replicas, and for a restart, the store keeps a bookmark, which holds no text.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cachetools import TTLCache

from symloop.agent import Agent
from symloop.errors import StoreError
from symloop.messages import Block, Media, Text, ToolCall, ToolResult
from symloop.runtime.sessions import GENERATED
from symloop.server.ask import Answer, Ask
from symloop.server.history import Digest, as_records
from symloop.server.problems import Problem
from symloop.session import Session, Step, decode, encode
from symloop.store import Store

MAX_LIVE_BYTES = 256 * 2**20
LIVE_FOR_S = 3600
_SESSION_OVERHEAD_BYTES = 32 * 2**10
_BLOCK_OVERHEAD_BYTES = 500


def live_sessions() -> TTLCache[bytes, Session]:
    return TTLCache(MAX_LIVE_BYTES, LIVE_FOR_S, getsizeof=_size)


class Unnamed:
    """One request's part in such a conversation."""

    def __init__(self, live: TTLCache[bytes, Session], store: Store, user: str, ask: Ask) -> None:
        self._live, self._store, self._user, self._ask = live, store, user, ask
        self._new = ask.turn.messages
        self._digest = Digest(user, ask.agent, ask.system)
        self._last_request = self._digest.add(ask.history[:-1])
        self._last_reply = self._digest.add(ask.history[-1:])
        self._this_request = self._digest.add(self._new)

    @asynccontextmanager
    async def open(self, agent: Agent) -> AsyncIterator[Session]:
        """The session, with all of the request in it except the user's new blocks."""
        ask = self._ask
        if ask.turn.results and not ask.history:
            raise Problem(400, "messages: Tool results need the calls before them, or an X-Session-Id.")
        # Taken out, so that a second request with the same history is a branch with a session of its own.
        live = self._live.pop(self._last_reply, None)
        as_found = list(live.log) if live else []
        session = live or await self._from_bookmark()
        missing = ask.before_prompt[len(ask.history) if live else 0 :]
        session.extend(as_records(missing, agent.max_tool_output_chars))
        self._start = session.length
        try:
            yield session
        except BaseException:
            if live:  # The client will ask again, and cannot send what it never saw.
                restored = Session(live.id, live.user)
                restored.extend(as_found)
                self._live[self._last_reply] = restored
            raise

    async def remember(self, answer: Answer) -> None:
        session = answer.result.session
        if answer.text or answer.calls:
            self._live[self._digest.add([answer.message])] = session
        # The run's first call is the one whose request the client's next one extends.
        records = session.log[self._start - session.start :] if session.start <= self._start else []
        step = next((record for record in records if isinstance(record, Step)), None)
        is_clients_own = step and step.messages == len(self._ask.history) + len(self._new)
        if step and is_clients_own and session.epoch and self._store.durable:
            saved = [encode(record).decode() for record in (session.epoch, step)]
            bookmark = {"request": self._this_request.hex(), "session": session.id, "records": saved}
            with suppress(StoreError):  # The answer is paid for, and matters more.
                await self._store.update_document(self._slot(self._this_request), lambda _: bookmark)

    async def _from_bookmark(self) -> Session:
        if self._ask.history:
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
    return min(_SESSION_OVERHEAD_BYTES + 2 * sum(map(_block_bytes, blocks)), MAX_LIVE_BYTES)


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
