"""Conversations with a session id. Any replica can continue one, and the last to do so keeps it open."""

from __future__ import annotations

import os

from symloop.agent import Agent
from symloop.cache import CachePolicy
from symloop.conversation import find_session, writing
from symloop.messages import Media, Message, Text, ToolResult
from symloop.server.client_request import ClientRequest
from symloop.server.history import as_records, missing_input, split_exchanges
from symloop.server.output_format import OutputFormat
from symloop.server.problems import Problem
from symloop.server.storage import Storage
from symloop.session import Compaction, Edited, Session, encode
from symloop.store import SessionInfo, SessionKey, Store


class StoredTurn:
    """One request to a stored session.

    `prompt` is given to the run, which calls it once it has the session's lease. No other request, on any replica, can
    then come between the checks and the run, so of two copies of one request only the first passes.
    """

    def __init__(
        self, request: ClientRequest, *, agent: Agent, storage: Storage, on_arrival: SessionInfo | None
    ) -> None:
        if on_arrival:
            _check_agent(on_arrival.agent, request)
        self._request, self._agent, self._storage = request, agent, storage
        self._length_on_arrival = on_arrival.length if on_arrival else 0

    async def prompt(self, session: Session) -> list[ToolResult | Text | Media] | None:
        """Check the request against the session, and give what the session lacks of it. None resumes the session."""
        request, answer = self._request, self._agent.compiled.answer
        if session.run and session.run.agents:
            _check_agent(session.run.agents[0], request)
        if self._was_answered_meanwhile(session):
            raise Problem(409, "The same message was being answered when this request came, so it was not run again.")
        history = [] if session.length else request.history_with_results
        session.extend(as_records(history))
        is_rewritten = bool(request.history) and any(isinstance(record, Compaction | Edited) for record in session.log)
        stored = await self._agent.sessions.transcript(session) if is_rewritten else session.messages
        new_input = missing_input(stored, request.history, request.new_input, answer.name if answer else None)
        if added := [*history, *new_input.messages]:
            await self._storage.check_room(session.user or "", sum(len(encode(message)) for message in added))
        return new_input.prompt

    def _was_answered_meanwhile(self, session: Session) -> bool:
        """Whether this is a double submit with no history, which only its timing tells from a message said twice."""
        if self._request.history or self._request.idempotency_key:
            return False
        since_arrival = session.log[max(0, self._length_on_arrival - session.start) :]
        if not any(isinstance(record, Message) and record.role == "assistant" for record in since_arrival):
            return False
        latest = split_exchanges(session.messages)[-1:]
        return any(exchange.prompt == list(self._request.new_input.blocks) for exchange in latest)


def _check_agent(name: str, request: ClientRequest) -> None:
    """Otherwise a client could use an agent that takes its tools to forge the tool results of one that does not."""
    if name not in ("", request.agent):
        raise Problem(409, f"This session is with {name}. Name that as the model, or use a new X-Session-Id.")


async def store_conversation(stateless: Session, *, agent: str, store: Store) -> Session:
    """Store a conversation that had no id, under a new one. Its reply is paid for, so it may pass the user's quota."""
    session, _ = find_session(os.urandom(12).hex(), stateless.user, store)
    async with writing(session, store, agent=agent, create=True, wait_s=0):
        session.extend(stateless.log)
    return session


async def save_paused_request(store: Store, key: SessionKey, request: ClientRequest) -> None:
    """Keep how a client set up a run that waits for approval. Whoever answers, such as the page, cannot know that."""
    setup = {
        "system": request.system,
        "max_output_tokens": request.max_output_tokens,
        "output_format": request.output_format and request.output_format._asdict(),
        "cache": request.cache and request.cache.to_json(),
    }
    await store.update_document(_paused_key(key), lambda _: setup)


async def paused_request(store: Store, info: SessionInfo) -> ClientRequest:
    """A request with the settings of the one whose run last waited for approval in this session."""
    (setup,) = await store.get_documents(_paused_key(info.key))
    if setup is None:
        return ClientRequest(agent=info.agent)
    return ClientRequest(
        agent=info.agent,
        system=tuple(setup["system"]),
        max_output_tokens=setup["max_output_tokens"],
        output_format=setup["output_format"] and OutputFormat(**setup["output_format"]),
        cache=CachePolicy.from_json(setup["cache"] or {}),
    )


def _paused_key(key: SessionKey) -> tuple[str, ...]:
    return ("session", *key, "paused request")
