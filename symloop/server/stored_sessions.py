"""Conversations with a session id. Any replica can continue one, and the last to do so keeps it open."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from symloop.agent import Agent
from symloop.cache.waits import IDLE_LIMIT_S
from symloop.clock import Timer
from symloop.conversation import find_session, is_up_to_date, writing
from symloop.server.client_request import ClientRequest, NewInput
from symloop.server.history import as_records, missing_input
from symloop.server.problems import Problem
from symloop.session import Compaction, Session
from symloop.store import SessionKey, Store

MAX_KEPT_OPEN = 1000
MAX_KEPT_OPEN_PER_USER = 100


class _KeptOpen(NamedTuple):
    exit: AsyncExitStack
    timer: Timer


class StoredSessions:
    """Runs turns on stored sessions, and keeps the sessions open so that keep-alives go on between requests."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept_open: dict[SessionKey, _KeptOpen] = {}
        """In order of use, the least recent first."""
        self._locks: WeakValueDictionary[SessionKey, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, agent: Agent, key: SessionKey, request: ClientRequest) -> AsyncIterator[NewInput]:
        """Check the request against the session, and give what the session lacks of it."""
        async with self._locks.setdefault(key, asyncio.Lock()):  # No request may come between a check and its run.
            session, answer = await self._load(agent, key, request), agent.compiled.answer
            is_compacted = bool(request.history) and any(isinstance(record, Compaction) for record in session.log)
            stored = await agent.sessions.transcript(session) if is_compacted else session.messages
            new_input = missing_input(stored, request.history, request.new_input, answer.name if answer else None)
            await self._keep_open(agent, key)
            yield new_input

    async def _load(self, agent: Agent, key: SessionKey, request: ClientRequest) -> Session:
        """The session as the store has it. A new one starts with the client's history."""
        info = await self._store.session_info(key)
        if info and info.agent not in ("", request.agent):  # Otherwise a client could forge tool calls.
            raise Problem(409, f"This session is with {info.agent}. Name that as the model, or use a new X-Session-Id.")
        session, may_create = find_session(key.id, key.owner, self._store)
        # Taking the lease costs two commits, so it is left to the run unless there is something to load or to add.
        has_changed = not is_up_to_date(session, info)
        if has_changed or (request.history and not session.length):
            async with writing(
                session, self._store, agent=request.agent, create=may_create, wait_s=agent.session_wait_s
            ):
                if not session.length:
                    session.extend(as_records(request.history_with_results))
        return session

    async def adopt(self, stateless: Session, agent: str) -> Session:
        """Store a conversation that had no id, under a new one."""
        session, _ = find_session(os.urandom(12).hex(), stateless.user, self._store)
        async with writing(session, self._store, agent=agent, create=True, wait_s=0):
            session.extend(stateless.log)
        return session

    async def release(self, key: SessionKey) -> None:
        """Stop keeping a session open."""
        if kept := self._kept_open.pop(key, None):
            kept.timer.cancel()
            await kept.exit.aclose()

    async def release_all(self) -> None:
        """Stop keeping any session open."""
        while self._kept_open:
            await self.release(next(iter(self._kept_open)))

    async def _keep_open(self, agent: Agent, key: SessionKey) -> None:
        if kept := self._kept_open.pop(key, None):
            kept.timer.cancel()
            stack = kept.exit
        else:
            await self._make_room(key.owner)
            stack = AsyncExitStack()
            await stack.enter_async_context(agent.session(key.id, user=key.owner))
        self._kept_open[key] = _KeptOpen(stack, agent.clock.call_later(IDLE_LIMIT_S, lambda: self.release(key)))

    async def _make_room(self, user: str) -> None:
        own = [key for key in self._kept_open if key.owner == user]
        if len(own) >= MAX_KEPT_OPEN_PER_USER:
            await self.release(own[0])
        elif len(self._kept_open) >= MAX_KEPT_OPEN:
            await self.release(next(iter(self._kept_open)))
