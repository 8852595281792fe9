"""Ending the holds that nobody will settle: those of dead processes, and those whose receipt has expired.

Their requests may have been billed, so they become uncertain charges. Only a request that was still queued for a
batch is known not to have been sent.
"""

from __future__ import annotations

import asyncio
import math
import time
from functools import partial
from typing import NamedTuple

from symloop.budget import Settlement
from symloop.budget.pot_keys import escape
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.ledger.postings import NEVER_SENT, hold_locks, post_settlement
from symloop.store.rows import OPEN, RECEIPT, RECEIPTED, HoldInfo, ReceiptRow
from symloop.store.waiting import Queues


class _Abandoned(NamedTuple):
    """A hold to give up, with the work that does so."""

    hold: HoldInfo
    prefix: str
    reason: str

    def give_up(self, tx: Transaction) -> None:
        if tx.get(self.prefix + escape(self.hold.id), HoldInfo):  # It may have been settled since it was found.
            is_unsent = self.hold.is_queued and self.prefix == OPEN
            settlement = NEVER_SENT if is_unsent else Settlement("uncertain", self.hold.amount, reason=self.reason)
            post_settlement(tx, self.hold.id, settlement)


class Recovery:
    """Looks for abandoned holds on one backend. Every process does, since no process is in charge."""

    def __init__(self, backend: Backend, queues: Queues) -> None:
        self._backend = backend
        self._queues = queues
        self._last_run_at = -math.inf

    def is_due(self, every_s: float) -> bool:
        """Whether this process has not looked for so many seconds."""
        return time.monotonic() - self._last_run_at >= every_s

    async def run(self) -> None:
        """Give up the abandoned holds."""
        self._last_run_at = time.monotonic()
        if found := await self._backend.run(self._find):
            await asyncio.gather(
                *(self._backend.run(each.give_up, locks=hold_locks(each.hold.id, each.hold.pots)) for each in found)
            )
            self._queues.wake({key for each in found for key in each.hold.pots})

    def _find(self, tx: Transaction) -> list[_Abandoned]:
        holds = [hold for _, hold in tx.scan(OPEN, HoldInfo)]
        dead = {writer for writer in {hold.writer for hold in holds} if not tx.is_alive(writer)}
        found = [_Abandoned(hold, OPEN, "process_died") for hold in holds if hold.writer in dead]
        for key, receipt in tx.scan(RECEIPT, ReceiptRow):
            if receipt.expires_at >= tx.now:
                continue
            kept = (tx.get(RECEIPTED + escape(hold_id), HoldInfo) for hold_id in receipt.hold_ids)
            expired = [_Abandoned(hold, RECEIPTED, "receipt_expired") for hold in kept if hold]
            if not expired:
                self._backend.run_later(partial(_drop_expired, key=key), locks=[key], until_done=False)
            found += expired
        return found


def _drop_expired(tx: Transaction, *, key: str) -> None:
    if (receipt := tx.get(key, ReceiptRow)) and receipt.expires_at < tx.now:
        tx.delete(key, ReceiptRow)
