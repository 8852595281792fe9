"""Reading the ledger: its entries, its holds, and an audit of both."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from heapq import merge
from itertools import islice

from symloop.budget.pot_keys import escape
from symloop.store.backends.backend import LAST_POSITION, Backend, Transaction
from symloop.store.ledger.audit import Report, audit
from symloop.store.rows import OPEN, RECEIPTED, UNCERTAIN, HoldInfo
from symloop.store.signing.chain import LedgerEntry
from symloop.store.signing.keys import parse_public_key

_EXPORT_PAGE = 1000


def list_holds(tx: Transaction, *, uncertain: bool, after: str, limit: int | None) -> list[HoldInfo]:
    """A page of the open holds, or the uncertain ones, in the order of their ids."""
    scans = [
        (hold for _, hold in tx.scan(prefix, HoldInfo, after=prefix + escape(after)))
        for prefix in ((UNCERTAIN,) if uncertain else (OPEN, RECEIPTED))
    ]
    return list(islice(merge(*scans, key=lambda hold: escape(hold.id)), limit))


async def export(backend: Backend) -> AsyncIterator[LedgerEntry]:
    """Every entry, oldest first, a page at a time."""
    # An entry can commit after one with a later position. A snapshot has none of those pending.
    last, after = await asyncio.to_thread(_last_position, backend), 0

    def next_page(tx: Transaction) -> list[LedgerEntry]:
        return tx.entries(after=after, before=last + 1, limit=_EXPORT_PAGE)

    while page := await backend.run(next_page):
        for entry in page:
            yield entry
        after = page[-1].position


def verify(backend: Backend, *, keys: Iterable[str] | None, head: str | None) -> Report:
    """Audit a snapshot of the ledger. This blocks the thread."""
    given = None if keys is None else {parse_public_key(key, "A key") for key in keys}
    with backend.snapshot() as snapshot:
        return audit(snapshot, backend.trusted_keys() if given is None else given, head)


def _last_position(backend: Backend) -> int:
    with backend.snapshot() as snapshot:
        newest = snapshot.tx.entries(after=0, before=LAST_POSITION, limit=1, newest_first=True)
    return newest[0].position if newest else 0
