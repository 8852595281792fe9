"""Cache preferences kept in a store: for everyone, for a user, or for a session."""

from __future__ import annotations

from symloop.cache import CachePolicy, Policy, resolve_policy
from symloop.runtime.settings import CacheChoice
from symloop.store import Store, open_store


def preference_key(user: str | None = None, session: str | None = None) -> tuple[str, ...]:
    if session is not None:
        return ("session", user or "", session)
    return ("global",) if user is None else ("user", user)


class Preferences:
    """With neither `user` nor `session` a method means the global level."""

    def __init__(self, store: str | Store) -> None:
        self._store = open_store(store)

    async def get(self, *, user: str | None = None, session: str | None = None) -> CachePolicy:
        (stored,) = await self._store.get_settings(preference_key(user, session))
        return CachePolicy.from_json(stored or {})

    async def set(self, cache: CacheChoice, *, user: str | None = None, session: str | None = None) -> None:
        """Replace a level's preference. What it leaves unset is inherited, so None clears it."""
        document = CachePolicy.of(cache).to_json() or None
        await self._store.update_setting(preference_key(user, session), lambda _: document)

    async def resolve(
        self, *, agent: CachePolicy, request: CachePolicy, user: str | None, session: str | None
    ) -> Policy:
        """The policy of a run, from all five levels."""
        keys = preference_key(user or "", session or ""), preference_key(user or ""), preference_key()
        of_session, of_user, of_store = (
            CachePolicy.from_json(one or {}) for one in await self._store.get_settings(*keys)
        )
        return resolve_policy(request=request, session=of_session, user=of_user, store=of_store, agent=agent)
