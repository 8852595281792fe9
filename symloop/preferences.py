"""Cache preferences kept in a store: for everyone, for a user, or for a session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from symloop.cache import CachePolicy, Policy, resolve_policy
from symloop.config.settings import CacheChoice
from symloop.store import Store, open_store


def preference_key(user: str | None = None, session: str | None = None) -> tuple[str, ...]:
    """Where a store keeps the preference of a session, of a user, or with neither, of everyone."""
    if session is not None:
        return ("session", user or "", session)
    return ("global",) if user is None else ("user", user)


class Preferences:
    """The cache preferences in a store. With neither `user` nor `session`, a method means the level for everyone."""

    def __init__(self, store: str | Store) -> None:
        self._store = open_store(store)

    async def get(self, *, user: str | None = None, session: str | None = None) -> CachePolicy:
        """What one level sets, without what it inherits."""
        (stored,) = await self._store.get_documents(preference_key(user, session))
        return CachePolicy.from_json(stored or {})

    async def set(self, cache: CacheChoice, *, user: str | None = None, session: str | None = None) -> None:
        """Replace a level's preference. What it leaves unset is inherited, so None clears it."""
        document = CachePolicy.of(cache).to_json() or None
        await self._store.update_document(preference_key(user, session), lambda _: document)

    async def update(self, fields: Mapping[str, Any], *, user: str | None = None, session: str | None = None) -> None:
        """Change some fields of a level's preference, atomically. None clears one."""
        CachePolicy.from_json(fields)

        def change(stored: Mapping[str, Any] | None) -> dict[str, Any] | None:
            return CachePolicy.from_json(_with_switch(stored or {}) | _with_switch(fields)).to_json() or None

        await self._store.update_document(preference_key(user, session), change)

    async def resolve(
        self, *, agent: CachePolicy, request: CachePolicy, user: str | None, session: str | None
    ) -> Policy:
        """The policy of a run, from all five levels."""
        keys = preference_key(user or "", session or ""), preference_key(user or ""), preference_key()
        of_session, of_user, of_store = (
            CachePolicy.from_json(one or {}) for one in await self._store.get_documents(*keys)
        )
        return resolve_policy(request=request, session=of_session, user=of_user, store=of_store, agent=agent)


@dataclass(frozen=True, kw_only=True, slots=True)
class PolicyLevels:
    """Everything that decides one run's cache policy. Stored preferences can change while the run waits."""

    store: Store | None
    agent: CachePolicy
    request: CachePolicy
    user: str | None
    session: str | None

    async def resolve(self) -> Policy:
        """The policy as the levels stand now."""
        if self.store is None:
            return resolve_policy(request=self.request, agent=self.agent)
        return await Preferences(self.store).resolve(
            agent=self.agent, request=self.request, user=self.user, session=self.session
        )

    async def forbid_keep_alive(self) -> bool:
        """Whether caching or keep-alives are turned off by now, which only a stored preference can have done."""
        if self.store is None:
            return False
        policy = await self.resolve()
        return not policy.enabled or policy.keep_alive is False


def _with_switch(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Store the strategy "off" as `enabled=False`, so that a later `enabled=True` can undo it."""
    return {**fields, "strategy": None, "enabled": False} if fields.get("strategy") == "off" else dict(fields)
