"""Holds that outlive their process.

A request in a provider's batch is answered hours later, perhaps after a restart. Its hold is therefore attached to a
receipt: a small JSON value, such as the batch's id, from which any process can collect the result. Such a hold stays
open when its process dies, until it is settled or the receipt expires.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from symloop.budget import Balance, Hold, Pot
from symloop.budget.pot_keys import escape
from symloop.errors import ConfigError
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.ledger.postings import hold_locks
from symloop.store.rows import OPEN, POT, RECEIPT, RECEIPTED, HoldInfo, ReceiptRow, path_key, to_json

_READS_IN_ADVANCE = 10_000


class BatchReceipt(NamedTuple):
    """A receipt, with those of its holds that are still open."""

    key: tuple[str, ...]
    value: Any
    holds: tuple[Hold, ...]
    expires_at: float


class Receipts:
    """The receipts of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def attach(self, key: tuple[str, ...], holds: Sequence[Hold], value: Any, *, expires_in_s: float) -> None:
        if not 0 <= expires_in_s < math.inf:
            raise ConfigError(f"expires_in_s={expires_in_s!r} is not a time. Give a number of seconds, zero or more.")
        row_key, text = path_key(RECEIPT, key), to_json(value)
        open_keys = {hold.id: OPEN + escape(hold.id) for hold in holds}

        def work(tx: Transaction) -> None:
            for hold_id, open_key in open_keys.items():
                if info := tx.get(open_key, HoldInfo):
                    tx.delete(open_key, HoldInfo)
                    tx.put(RECEIPTED + escape(hold_id), info)
            earlier = tx.get(row_key, ReceiptRow)
            hold_ids = list(dict.fromkeys([*(earlier.hold_ids if earlier else ()), *open_keys]))
            expires_at = tx.now + expires_in_s
            tx.put(row_key, ReceiptRow(key=key, json=text, hold_ids=hold_ids, expires_at=expires_at, writer=tx.writer))

        # The holds need no lock: only their own process changes them for as long as it is alive.
        reads = [row_key, *open_keys.values()][:_READS_IN_ADVANCE]
        await self._backend.save(work, locks=[row_key], reads=reads)

    async def adopt(self, prefix: tuple[str, ...]) -> list[BatchReceipt]:
        keys = await self._backend.run(lambda tx: [key for key, _ in tx.scan(path_key(RECEIPT, prefix), ReceiptRow)])
        adopted = [await self._backend.run(partial(_adopt, row_key=key), locks=[key], reads=[key]) for key in keys]
        return [receipt for receipt in adopted if receipt]

    async def drop(self, key: tuple[str, ...]) -> None:
        row_key = path_key(RECEIPT, key)

        def work(tx: Transaction) -> None:
            if row := tx.get(row_key, ReceiptRow):
                for info in _open_holds(tx, row):
                    tx.delete(RECEIPTED + escape(info.id), HoldInfo)
                    tx.put(OPEN + escape(info.id), info._replace(writer=tx.writer, is_queued=False))
                tx.delete(row_key, ReceiptRow)

        def locks(tx: Transaction) -> set[str]:
            row = tx.get(row_key, ReceiptRow)
            return {lock for info in (_open_holds(tx, row) if row else ()) for lock in hold_locks(info.id, info.pots)}

        await self._backend.save(work, locks=[row_key, *await self._backend.run(locks)], reads=[row_key])


def _adopt(tx: Transaction, *, row_key: str) -> BatchReceipt | None:
    row = tx.get(row_key, ReceiptRow)
    if row is None or (row.writer != tx.writer and tx.is_alive(row.writer)):
        return None
    tx.put(row_key, row._replace(writer=tx.writer))
    holds = tuple(_as_hold(tx, info) for info in _open_holds(tx, row))
    return BatchReceipt(key=tuple(row.key), value=json.loads(row.json), holds=holds, expires_at=row.expires_at)


def _open_holds(tx: Transaction, row: ReceiptRow) -> list[HoldInfo]:
    return [info for hold_id in row.hold_ids if (info := tx.get(RECEIPTED + escape(hold_id), HoldInfo))]


def _as_hold(tx: Transaction, info: HoldInfo) -> Hold:
    balances = [tx.get(POT + key, Balance) or Balance(key, None, None) for key in info.pots]
    return Hold(
        id=info.id,
        amount=info.amount,
        output_tokens=info.output_tokens,
        request_hash=info.request_hash,
        pots=tuple(Pot(each.pot, each.limit_pico, each.limit_tokens) for each in balances),
    )
