"""Stored sessions, which any replica can continue. The one that ran the last turn keeps the cache warm."""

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
from symloop.runtime.journal import working, writing
from symloop.runtime.sessions import find_session
from symloop.server.ask import Ask, Turn
from symloop.server.history import as_records, unseen
from symloop.server.problems import Problem
from symloop.session import Compaction, Session
from symloop.store import SessionKey, Store

MAX_HELD = 1000
MAX_HELD_PER_USER = 100


class _Held(NamedTuple):
    exit: AsyncExitStack
    timer: Timer


class NamedSessions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[SessionKey, _Held] = {}
        """The least recently used first."""
        self._locks: WeakValueDictionary[SessionKey, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, agent: Agent, key: SessionKey, ask: Ask) -> AsyncIterator[Turn]:
        """Check the request against the session, and give what the session lacks of it."""
        async with self._locks.setdefault(key, asyncio.Lock()):  # No request may come between a check and its run.
            session, answer = await self._load(agent, key, ask), agent.compiled.answer
            is_compacted = bool(ask.history) and any(isinstance(record, Compaction) for record in session.log)
            stored = await agent.sessions.transcript(session) if is_compacted else session.messages
            turn = unseen(stored, ask.history, ask.turn, answer.name if answer else None)
            await self._hold(agent, key)
            yield turn

    async def _load(self, agent: Agent, key: SessionKey, ask: Ask) -> Session:
        """The session as the store has it. A new one starts with the client's history."""
        info = await self._store.session_info(key)
        if info and info.agent not in ("", ask.agent):  # Or a client could write one agent's tool calls for another.
            raise Problem(409, f"This session is with {info.agent}. Name that as the model, or use a new X-Session-Id.")
        session, may_create = find_session(key.id, key.owner, self._store)
        state = working(session)
        # Taking the lease costs two commits, so it is left to the run unless there is something to load or to add.
        has_changed = ((info.uid, info.length) if info else (None, 0)) != (state.uid, session.length)
        if has_changed or (ask.history and not session.length):
            async with writing(session, self._store, agent=ask.agent, create=may_create, wait_s=agent.session_wait_s):
                if not session.length:
                    session.extend(as_records(ask.before_prompt, agent.max_tool_output_chars))
        return session

    async def adopt(self, unnamed: Session, agent: str) -> Session:
        """Store a conversation that had no id, under a new one."""
        session, _ = find_session(os.urandom(12).hex(), unnamed.user, self._store)
        async with writing(session, self._store, agent=agent, create=True, wait_s=0):
            session.extend(unnamed.log)
        return session

    async def release(self, key: SessionKey) -> None:
        if held := self._held.pop(key, None):
            held.timer.cancel()
            await held.exit.aclose()

    async def release_all(self) -> None:
        while self._held:
            await self.release(next(iter(self._held)))

    async def _hold(self, agent: Agent, key: SessionKey) -> None:
        if held := self._held.pop(key, None):
            held.timer.cancel()
            stack = held.exit
        else:
            await self._make_room(key.owner)
            stack = AsyncExitStack()
            await stack.enter_async_context(agent.session(key.id, user=key.owner))
        self._held[key] = _Held(stack, agent.clock.call_later(IDLE_LIMIT_S, lambda: self.release(key)))

    async def _make_room(self, user: str) -> None:
        own = [key for key in self._held if key.owner == user]
        if len(own) >= MAX_HELD_PER_USER:
            await self.release(own[0])
        elif len(self._held) >= MAX_HELD:
            await self.release(next(iter(self._held)))
