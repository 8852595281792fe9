"""Stored sessions, which any replica can continue. The one that ran the last turn keeps the cache warm."""

from __future__ import annotations

import os
from contextlib import AsyncExitStack
from typing import NamedTuple

from symloop.agent import Agent
from symloop.cache.waits import IDLE_LIMIT_S
from symloop.clock import Timer
from symloop.runtime.journal import writing
from symloop.runtime.sessions import find_session
from symloop.server.ask import Ask, Turn
from symloop.server.history import as_records, unseen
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

    async def open(self, agent: Agent, key: SessionKey, ask: Ask) -> Turn:
        """Check the request against the session, and return what the session lacks of it."""
        setup = agent.setup
        session, may_create = find_session(key.id, key.owner, self._store)
        create = may_create and bool(ask.turn.blocks or ask.history)
        async with writing(session, self._store, agent=ask.agent, create=create, wait_s=agent.session_wait_s):
            if not session.length:
                session.extend(as_records(ask.history, agent.max_tool_output_chars))
            is_compacted = bool(ask.history) and any(isinstance(record, Compaction) for record in session.log)
            stored = await agent.sessions.transcript(session) if is_compacted else session.messages
            turn = unseen(stored, ask.history, ask.turn, setup.answer.name if setup.answer else None)
        await self._hold(agent, key)
        return turn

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
        stack = held.exit if held else AsyncExitStack()
        self._held[key] = _Held(stack, agent.clock.call_later(IDLE_LIMIT_S, lambda: self.release(key)))
        if held is None:
            await stack.enter_async_context(agent.session(key.id, user=key.owner))
            own = [each for each in self._held if each.owner == key.owner]
            if len(own) > MAX_HELD_PER_USER:
                await self.release(own[0])
            elif len(self._held) > MAX_HELD:
                await self.release(next(iter(self._held)))
