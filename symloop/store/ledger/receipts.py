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

# Each hold can have pots of its own, and PostgreSQL has room for only some thousands of locks.
_MOVED_PER_COMMIT = 200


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

        def work(tx: Transaction) -> None:
            earlier = tx.get(row_key, ReceiptRow)
            hold_ids = list(dict.fromkeys([*(earlier.hold_ids if earlier else ()), *(hold.id for hold in holds)]))
            expires_at = tx.now + expires_in_s
            tx.put(row_key, ReceiptRow(key=key, json=text, hold_ids=hold_ids, expires_at=expires_at, writer=tx.writer))

        # The receipt comes first, so that no hold is ever kept open with nothing to expire it.
        await self._backend.save(work, locks=[row_key], reads=[row_key])
        await self._move(holds, source=OPEN, target=RECEIPTED)

    async def adopt(self, prefix: tuple[str, ...]) -> list[BatchReceipt]:
        keys = await self._backend.run(lambda tx: [key for key, _ in tx.scan(path_key(RECEIPT, prefix), ReceiptRow)])
        adopted = [await self._backend.run(partial(_adopt, row_key=key), locks=[key], reads=[key]) for key in keys]
        return [receipt for receipt in adopted if receipt]

    async def drop(self, key: tuple[str, ...]) -> None:
        row_key = path_key(RECEIPT, key)
        holds = await self._backend.run(lambda tx: _open_holds(tx, tx.get(row_key, ReceiptRow)), reads=[row_key])
        await self._move(holds, source=RECEIPTED, target=OPEN)
        await self._backend.save(lambda tx: tx.delete(row_key, ReceiptRow), locks=[row_key])

    async def _move(self, holds: Sequence[Hold], *, source: str, target: str) -> None:
        def work(tx: Transaction, key_parts: list[str]) -> None:
            for part in key_parts:
                if info := tx.get(source + part, HoldInfo):
                    tx.delete(source + part, HoldInfo)
                    tx.put(target + part, info._replace(writer=tx.writer, is_queued=False))

        for start in range(0, len(holds), _MOVED_PER_COMMIT):
            page = holds[start : start + _MOVED_PER_COMMIT]
            key_parts = [escape(hold.id) for hold in page]
            await self._backend.save(
                partial(work, key_parts=key_parts),
                locks=[lock for hold in page for lock in hold_locks(hold.id, [pot.key for pot in hold.pots])],
                reads=[source + part for part in key_parts],
            )


def _adopt(tx: Transaction, *, row_key: str) -> BatchReceipt | None:
    row = tx.get(row_key, ReceiptRow)
    if row is None or (row.writer != tx.writer and tx.is_alive(row.writer)):
        return None
    tx.put(row_key, row._replace(writer=tx.writer))
    holds = _open_holds(tx, row)
    return BatchReceipt(key=tuple(row.key), value=json.loads(row.json), holds=holds, expires_at=row.expires_at)


def _open_holds(tx: Transaction, row: ReceiptRow | None) -> tuple[Hold, ...]:
    found = (tx.get(RECEIPTED + escape(hold_id), HoldInfo) for hold_id in (row.hold_ids if row else ()))
    return tuple(_as_hold(tx, info) for info in found if info)


def _as_hold(tx: Transaction, info: HoldInfo) -> Hold:
    balances = [tx.get(POT + key, Balance) or Balance(key, None, None) for key in info.pots]
    return Hold(
        id=info.id,
        amount=info.amount,
        output_tokens=info.output_tokens,
        request_hash=info.request_hash,
        pots=tuple(Pot(each.pot, each.limit_pico, each.limit_tokens) for each in balances),
    )
