"""Listing, searching, measuring and deleting sessions. None of this needs a lease."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Literal

from symloop.errors import ConfigError
from symloop.logs import log
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.documents import delete_documents
from symloop.store.rows import DOCUMENT, SESSION, DocumentRow, SessionRow, path_key, session_key
from symloop.store.sessions.log import is_leased
from symloop.store.sessions.values import SessionInfo, SessionKey
from symloop.store.waiting import Queues

Order = Literal["updated", "cost"]

# Few enough that calls which share the database are not kept waiting for long.
DELETED_PER_COMMIT = 50
# What a session takes up beside its records. Without it, a quota would allow any number of tiny sessions.
SESSION_OVERHEAD_BYTES = 512


class SessionCatalog:
    """The sessions of one backend, as a whole. `Store` documents each method."""

    def __init__(self, backend: Backend, queues: Queues) -> None:
        self._backend = backend
        self._queues = queues

    async def info(self, key: SessionKey) -> SessionInfo | None:
        row = await self._backend.run(lambda tx: tx.get(session_key(*key), SessionRow))
        return _info(row) if row else None

    async def newest(self, owner: str | None, *, limit: int, offset: int) -> list[SessionInfo]:
        return await self._backend.run(partial(_newest, owner=owner, limit=limit, offset=offset))

    async def find(
        self, owner: str | None, *, text: str, order: Order, waiting_only: bool, limit: int, offset: int
    ) -> tuple[list[SessionInfo], int]:
        if order not in ("updated", "cost"):
            raise ConfigError(f'order={order!r} is not known. Use "updated" or "cost".')
        words, limit, offset = text.casefold().split(), max(limit, 0), max(offset, 0)

        def matches(row: SessionRow) -> bool:
            searched = f"{row.id} {row.title}".casefold()
            return (row.is_waiting or not waiting_only) and all(word in searched for word in words)

        def work(tx: Transaction) -> tuple[list[SessionInfo], int]:
            if not words and not waiting_only and order == "updated":  # The database can page and count these itself.
                return _newest(tx, owner=owner, limit=limit, offset=offset), tx.measure(_prefix(owner), SessionRow)[0]
            rows = [row for _, row in tx.scan(_prefix(owner), SessionRow) if matches(row)]
            rows.sort(key=attrgetter("updated_at"), reverse=True)
            if order == "cost":
                rows.sort(key=lambda row: row.cost_pico or 0, reverse=True)
            return list(map(_info, rows[offset : offset + limit])), len(rows)

        return await self._backend.run(work)

    async def stored_bytes(self, owner: str) -> int:
        def work(tx: Transaction) -> int:
            sessions, total = tx.measure(_prefix(owner), SessionRow)
            for kind in ("session", "user"):
                total += tx.measure(path_key(DOCUMENT, (kind, owner)), DocumentRow)[1]
            return total + sessions * SESSION_OVERHEAD_BYTES

        return await self._backend.run(work)

    async def delete(self, key: SessionKey) -> bool:
        deleted = await self._delete_together([key], idle_since=None)
        await self._backend.erase_deleted()
        return bool(deleted)

    async def delete_many(self, *, owner: str | None, older_than_s: float | None) -> int:
        if older_than_s is None and owner is None:
            raise ConfigError("Say which sessions to delete: give older_than_s, owner or both.")
        if older_than_s is not None and not 0 <= older_than_s < math.inf:
            raise ConfigError(f"older_than_s={older_than_s!r} is not an age. Give a number of seconds, zero or more.")
        idle_since = None if older_than_s is None else await self._backend.run(attrgetter("now")) - older_than_s
        deleted, after = 0, ""

        def next_keys(tx: Transaction) -> list[SessionKey]:
            rows = tx.scan(_prefix(owner), SessionRow, after=after, updated_before=idle_since)
            return [SessionKey(row.owner, row.id) for _, row in islice(rows, DELETED_PER_COMMIT)]

        while keys := await self._backend.run(next_keys):
            deleted += await self._delete_together(keys, idle_since=idle_since)
            after = session_key(*keys[-1])
            await asyncio.sleep(0)  # The memory backend never suspends.
        if deleted:
            await self._backend.erase_deleted()
        return deleted

    def evict(self, *, is_enough: Callable[[], bool]) -> None:
        """Delete the sessions that were written longest ago, and are not in use, until that is enough."""

        def work(tx: Transaction) -> None:
            evicted = 0
            for row in sorted((row for _, row in tx.scan(SESSION, SessionRow)), key=attrgetter("updated_at")):
                if not is_enough() and not is_leased(tx, row):
                    evicted += _delete(tx, SessionKey(row.owner, row.id), idle_since=None)
            if evicted:
                advice = "Use a database to keep every session."
                log("warning", "memory_store_dropped_sessions", sessions=evicted, advice=advice)

        self._backend.run_later(work, locks=[SESSION])

    async def _delete_together(self, keys: list[SessionKey], *, idle_since: float | None) -> int:
        row_keys = [session_key(*key) for key in keys]
        try:
            return await self._backend.run(
                lambda tx: sum(_delete(tx, key, idle_since=idle_since) for key in keys), locks=row_keys, reads=row_keys
            )
        finally:
            self._queues.wake(row_keys)


def _delete(tx: Transaction, key: SessionKey, *, idle_since: float | None) -> bool:
    """Delete a session and its documents. With `idle_since`, spare one that is in use or was written since."""
    row = tx.get(session_key(*key), SessionRow)
    if row and idle_since is not None and (row.updated_at >= idle_since or is_leased(tx, row)):
        return False
    if row:
        tx.drop_records(row.uid)
        tx.delete(session_key(*key), SessionRow)
    delete_documents(tx, ("session", *key))
    return row is not None


def _newest(tx: Transaction, *, owner: str | None, limit: int, offset: int) -> list[SessionInfo]:
    return list(map(_info, tx.newest(_prefix(owner), SessionRow, limit=max(limit, 0), offset=max(offset, 0))))


def _prefix(owner: str | None) -> str:
    return SESSION if owner is None else session_key(owner, "")


def _info(row: SessionRow) -> SessionInfo:
    return SessionInfo(
        key=SessionKey(row.owner, row.id),
        agent=row.agent,
        created_at=row.created_at,
        updated_at=row.updated_at,
        length=row.length,
        uid=row.uid,
        size_bytes=row.size_bytes,
        title=row.title,
        cost_pico=row.cost_pico,
        is_waiting=row.is_waiting,
    )
