"""Revoking a user's tokens. The store keeps the time of the revocation, and only tokens issued after it count."""

from __future__ import annotations

import time

from cachetools import TTLCache

from symloop.store import Store

RECHECK_EVERY_S = 5
"""How long another replica may go on accepting a revoked token."""


class Revocations:
    """The revocations in a store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: TTLCache[str, float] = TTLCache(maxsize=10_000, ttl=RECHECK_EVERY_S)

    async def revoke(self, user: str) -> float:
        """End every token that the user has now, and return the time."""
        now = time.time()
        await self._store.update_document(_key(user), lambda _: {"revoked_at": now})
        self._known[user] = now
        return now

    async def lift(self, user: str) -> None:
        """Accept the user's earlier tokens again."""
        await self._store.update_document(_key(user), lambda _: None)
        self._known.pop(user, None)

    async def revoked_at(self, user: str) -> float | None:
        """When the user's tokens were last revoked, if they ever were."""
        if (known := self._known.get(user)) is None:
            (document,) = await self._store.get_documents(_key(user))
            # A revocation made here during the read is newer than what was read.
            known = self._known.setdefault(user, document["revoked_at"] if document else 0)
        return known or None


def _key(user: str) -> tuple[str, ...]:
    # Not among the user's own documents, since deleting their data must not bring their tokens back.
    return ("revoked", user)
