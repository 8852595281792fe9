"""What a client and a worker pass through the store, since it is too large or too private for Temporal's history."""

from __future__ import annotations

import os
from decimal import Decimal
from typing import Any

from symloop.budget import Balance, Budget, Pot
from symloop.budget.pot_keys import pot_key
from symloop.config import PromptPart, UserPrompt, read_parts
from symloop.errors import ConfigError, ProviderError, SymloopError
from symloop.messages import Message
from symloop.runtime import CompiledAgent, Decisions, partial_answer
from symloop.session import Session, decode, encode
from symloop.store import Store

_PROVIDER_DETAILS = ("kind", "status", "retryable", "retry_after_s", "maybe_billed")


def shared_store(compiled: CompiledAgent) -> Store:
    """The agent's store, which must be one that other processes can open."""
    if compiled.store is None or not compiled.store.durable:
        raise ConfigError(
            "A durable run needs a store that its client and all workers share. "
            'Set store="postgresql://..." (or "sqlite:///PATH" on one host), or SYMLOOP_STORE.'
        )
    return compiled.store


class Payloads:
    """One run's part of a document that belongs to its session. Text stays only while the session's log lacks it."""

    def __init__(self, compiled: CompiledAgent, run_id: str, session_id: str, user: str | None) -> None:
        self._agent, self._store, self._run_id = compiled, shared_store(compiled), run_id
        self._key = ("session", user or "", session_id, "durable")
        self.counter = Pot(pot_key("run", run_id, "object=meter", None, 0), None, None, Budget(tokens=0))
        """Has no limit. It totals the run's charges, those of sub-agents and of dead workers included."""

    async def charges(self) -> tuple[Decimal | None, Decimal | None]:
        """USD settled and uncertain, once the run is over. A hold that is still open is a lost worker's."""
        key = self.counter.key
        found = await self._store.balances(after=key[:-1], limit=1)
        balance = found[0] if found and found[0].pot == key else Balance(key, None, None)
        return balance.spent.usd, balance.uncertain.plus(balance.held).usd

    async def put_prompt(self, prompt: UserPrompt) -> None:
        parts = read_parts(prompt, "prompt")
        if parts.results or not parts.blocks:
            raise ConfigError("A durable run starts with a prompt of text or media. Pass tool results to agent.run().")
        await self._put({"prompt": [encode(Message("user", tuple(parts.blocks))).decode(), parts.marks]})

    async def prompt(self) -> list[PromptPart] | None:
        if (stored := await self._get("prompt")) is None:
            return None
        message: Any = decode(stored[0].encode())
        parts = list(message.blocks)
        for index, ttl in stored[1]:
            parts[index] = {
                "type": "text",
                "text": parts[index].text,
                "cache_control": {"type": "ephemeral", "ttl": ttl},
            }
        return parts

    async def drop_prompt(self) -> None:
        await self._put({"prompt": None})

    async def put_reasons(self, decisions: Decisions) -> dict[str, bool | str]:
        """The decisions, with a ticket in place of each reason. Of two people's reasons, only the winner's is read."""
        tickets = {name: f"reason-{os.urandom(8).hex()}" for name, one in decisions.items() if isinstance(one, str)}
        await self._put({ticket: decisions[name] for name, ticket in tickets.items()})
        return {**decisions, **tickets}

    async def with_reasons(self, decisions: Decisions) -> Decisions:
        async def reason(text: str) -> str:
            stored: str | None = await self._get(text)
            return text if stored is None else stored

        return {name: await reason(one) if isinstance(one, str) else one for name, one in decisions.items()}

    async def drop_reasons(self, decisions: Decisions) -> None:
        await self._put({one: None for one in decisions.values() if isinstance(one, str)})

    async def put_output(self, output: Any, session: Session) -> None:
        from pydantic_core import to_jsonable_python

        if output != self._answer_in(session):  # There is none, or the agent's own code made it.
            await self._put({"output": [to_jsonable_python(output, fallback=str, bytes_mode="base64")]})

    async def output(self, session: Session) -> Any:
        """`session` must be as the run left it."""
        from pydantic import TypeAdapter, ValidationError

        if (stored := await self._get("output")) is None:
            return self._answer_in(session)
        try:
            return TypeAdapter(self._agent.settings.output_type).validate_python(stored[0])
        except ValidationError:
            return stored[0]

    async def put_error(self, error: Exception) -> None:
        details = {name: getattr(error, name) for name in _PROVIDER_DETAILS if isinstance(error, ProviderError)}
        message = str(error) if isinstance(error, SymloopError) else f"The agent raised {error!r}."
        await self._put({"error": [type(error).__name__, message, details], "prompt": None})

    async def error(self) -> SymloopError | None:
        if (stored := await self._get("error")) is None:
            return None
        name, message, details = stored
        kind = next((kind for kind in SymloopError.__subclasses__() if kind.__name__ == name), SymloopError)
        return ProviderError(message, **details) if details else kind(message)

    def _answer_in(self, session: Session) -> Any:
        return session.last_reply and partial_answer(session.last_reply.message, self._agent.answer)

    async def _put(self, items: dict[str, object]) -> None:
        """None removes an item."""

        def change(document: dict[str, object] | None) -> object:
            merged = (document or {}) | {f"{self._run_id}/{name}": value for name, value in items.items()}
            return {name: value for name, value in merged.items() if value is not None} or None

        if items:
            await self._store.update_document(self._key, change)

    async def _get(self, name: str) -> Any:
        (document,) = await self._store.get_documents(self._key)
        return (document or {}).get(f"{self._run_id}/{name}")
