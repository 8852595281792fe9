"""The cache policy of a meter's calls, what its strategy learns, and the keep-alives between a client's requests."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from symloop.cache import CacheDriver, CachePolicy, Policy, WaitKind, resolve_policy
from symloop.cache.policy import DEFAULT_STRATEGY
from symloop.clock import Clock
from symloop.errors import ErrorCause, ProviderError
from symloop.meter.conversations import Conversation
from symloop.meter.request import ClientRequest
from symloop.metering import KeepAlive, PaidCall, Payer, PromptSize, StoredLearning, Terms
from symloop.preferences import PolicyLevels
from symloop.store import Store
from symloop.usage import Usage

MAX_KEPT_BODY_BYTES = 64 * 2**20
SAVE_LEARNING_EVERY_S = 10.0

_NO_POLICY = CachePolicy()
_REFRESH_TERMS = Terms(purpose="refresh", waits_for_room=False, reports_text=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class _Waiting:
    """A conversation between two requests, with the last one, which a keep-alive repeats."""

    conversation: Conversation
    request: ClientRequest
    usage: Usage | None
    cache: CacheDriver
    new_payer: Callable[[], Payer | None]
    user: str | None

    @property
    def size_bytes(self) -> int:
        return len(self.request.body.raw) + 1000 * len(self.request.outline) + 16_000


class Caching:
    """Everything about the cache that outlasts one call."""

    def __init__(self, policy: CachePolicy, *, store: Store | None, name: str, clock: Clock) -> None:
        self._policy, self._store, self._clock = policy, store, clock
        self._without_preferences = resolve_policy(agent=policy)
        learned: dict[str, Any] = {}
        self._learning = StoredLearning(learned, store=store, name=name, policy=self._without_preferences)
        self._saved_at: float | None = None
        self._lock = threading.Lock()
        # The only place where a prompt's text is kept. Timers know only the keys, so that this limit holds.
        self._waiting: LRUCache[str, _Waiting] = LRUCache(MAX_KEPT_BODY_BYTES, lambda waiting: waiting.size_bytes)

    async def policy_for(self, user: str | None) -> Policy:
        """The meter's policy, under the preferences that the store has for this user and for everyone."""
        if self._store is None:
            return self._without_preferences
        if self._saved_at is None:
            await self._learning.load()
            self._saved_at = self._clock.now() - SAVE_LEARNING_EVERY_S
        return await self._levels(user).resolve()

    def names_strategy(self, policy: Policy) -> bool:
        """Whether someone has chosen the strategy, so that its markers replace a client's own."""
        return self._policy.strategy is not None or policy.name != DEFAULT_STRATEGY

    def driver(self, conversation: Conversation, policy: Policy, *, can_refresh: bool) -> CacheDriver:
        """The conversation's planner under this policy. Clients never say that they are done, so any wait counts."""
        waits: frozenset[WaitKind] = frozenset(("tool", "user") if can_refresh else ())
        return CacheDriver(planner=conversation.planner, policy=policy, learning=self._learning, refreshable=waits)

    async def save_learning(self, *, at_once: bool = False) -> None:
        """Share what the strategy has learned with other processes, now and then."""
        now = self._clock.now()
        if self._saved_at is not None and (at_once or now - self._saved_at >= SAVE_LEARNING_EVERY_S):
            self._saved_at = now
            await self._learning.save()

    def keep_alive(
        self,
        conversation: Conversation,
        request: ClientRequest,
        cache: CacheDriver,
        *,
        user: str | None,
        new_payer: Callable[[], Payer | None],
    ) -> None:
        """Refresh the request's entry for as long as that pays, and `new_payer` gives someone to pay for it."""
        if conversation.last is None or cache.refresh_at(conversation.last.wait) is None:
            return
        key = conversation.id
        waiting = _Waiting(
            conversation=conversation,
            request=request,
            usage=conversation.last.usage,
            cache=cache,
            new_payer=new_payer,
            user=user,
        )
        if waiting.size_bytes <= MAX_KEPT_BODY_BYTES:
            with self._lock:
                self._waiting[key] = waiting
            conversation.keep_alive = KeepAlive(
                due_at=partial(self._due_at, key), refresh=partial(self._refresh, key), clock=self._clock, run_id=key
            )

    async def stop_keeping_alive(self, conversation: Conversation, *, at_once: bool = False) -> None:
        """The conversation's next request has come, or none will."""
        keep_alive, conversation.keep_alive = conversation.keep_alive, None
        if keep_alive:
            self._forget(conversation.id)
            await keep_alive.stop(at_once=at_once)

    def forget_waiting(self) -> list[Conversation]:
        """Send no more keep-alives for the requests so far. Returns their conversations."""
        with self._lock:
            conversations = [waiting.conversation for waiting in self._waiting.values()]
            self._waiting.clear()
        return conversations

    async def close(self) -> None:
        """Stop the keep-alives, and save what was learned."""
        for conversation in self.forget_waiting():
            await self.stop_keeping_alive(conversation, at_once=True)
        await self.save_learning(at_once=True)

    def _due_at(self, key: str) -> float | None:
        waiting = self._find(key)
        due = waiting.cache.refresh_at("tool") if waiting else None
        if due is None:
            self._forget(key)
        return due

    async def _refresh(self, key: str) -> bool:
        was_sent = False
        try:
            waiting = self._find(key)
            was_sent = waiting is not None and await self._send_if_wanted(waiting)
            return was_sent
        finally:
            if not was_sent:
                self._forget(key)

    async def _send_if_wanted(self, waiting: _Waiting) -> bool:
        request, wire = waiting.request, waiting.request.target.wire
        if request.upstream.is_closed or not waiting.cache.wants_refresh(self._clock.now()):
            return False
        if await self._levels(waiting.user).forbid_keep_alive() or not (payer := waiting.new_payer()):
            return False
        usage = waiting.usage
        size = PromptSize(usage.input_tokens, 0, least=request.size.least) if usage else request.size
        request = replace(request, delivery=None, size=size, needs_limit=True, on_response=lambda *_: None)
        while (limit := wire.refresh_output_tokens) is not None:
            refresh = replace(request, max_output_tokens=limit, min_output_tokens=limit)
            try:
                await PaidCall(request=refresh, payer=payer, cache=waiting.cache, terms=_REFRESH_TERMS).make()
                return True
            except ProviderError as error:
                if error.cause is not ErrorCause.REQUEST:
                    raise
                wire.refresh_was_refused(limit)
        return False

    def _find(self, key: str) -> _Waiting | None:
        with self._lock:
            return self._waiting.get(key)

    def _forget(self, key: str) -> None:
        with self._lock:
            self._waiting.pop(key, None)

    def _levels(self, user: str | None) -> PolicyLevels:
        return PolicyLevels(store=self._store, agent=self._policy, request=_NO_POLICY, user=user, session=None)
