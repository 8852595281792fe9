"""Reserving and settling: the two writes around every paid call."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from symloop.budget import Balance, Hold, HoldRequest, Settlement
from symloop.budget.pot_keys import escape
from symloop.budget.reservation import distinct, grant, refusal
from symloop.errors import StoreError
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.ledger.balances import balance_of, rows_read_for
from symloop.store.ledger.limits import Limits, check_still_declared
from symloop.store.ledger.postings import NEVER_SENT, hold_locks, post_hold, post_settlement
from symloop.store.ledger.recovery import Recovery
from symloop.store.ledger.spend import SpendTotals
from symloop.store.rows import OPEN, TICKETS, HoldInfo
from symloop.store.sessions.log import write_log
from symloop.store.sessions.values import Append
from symloop.store.waiting import Queues, Waiter

# How often to look for the holds of dead processes: in passing, and when holds stand in the way.
RECOVER_EVERY_S, RECOVER_WHILE_WAITING_S = 10.0, 0.5


class Holds:
    """Opens and ends the holds of one backend. `Store` documents each method."""

    def __init__(
        self, backend: Backend, *, queues: Queues, limits: Limits, recovery: Recovery, spend: SpendTotals
    ) -> None:
        self._backend = backend
        self._queues = queues
        self._limits = limits
        self._recovery = recovery
        self._spend = spend

    async def reserve(self, request: HoldRequest, log: Append | None, *, log_if_refused: bool) -> Hold:
        for pot in request.pots:
            if pot.budget and pot.budget.name is not None and pot.budget not in self._limits.declared:
                await self._limits.declare(pot.budget)
        waiter = self._queues.new_waiter()
        attempt = _Reservation(request, waiter, log=log, log_if_refused=log_if_refused)
        locks, reads = self._locks_and_reads(request.id, attempt.pot_keys, log)
        try:
            try:
                while not (hold := await self._backend.run(attempt.run, locks=locks, reads=reads)):
                    if self._recovery.is_due(RECOVER_WHILE_WAITING_S):
                        await self._recovery.run()
                    await waiter.wait()
            finally:
                waiter.leave()
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            if is_cancelled or attempt.may_have_hold:  # After a cancellation the attempt may still be running.
                await self._void_unsent(request.id, attempt.pot_keys, wait=is_cancelled)
            raise
        if hold.pots:
            self._backend.track(hold.pots)
        return hold

    async def settle(self, hold: Hold, settlement: Settlement, log: Append | None) -> tuple[Balance, ...]:
        def end_hold(tx: Transaction) -> None:
            post_settlement(tx, hold.id, settlement)

        def work(tx: Transaction) -> tuple[Balance, ...]:
            end_hold(tx)
            if log:
                write_log(tx, log)
            return tuple([balance_of(tx, pot) for pot in hold.pots])

        keys = [pot.key for pot in hold.pots]
        locks, reads = self._locks_and_reads(hold.id, keys, log)
        try:
            balances = await self._backend.save(work, locks=locks, reads=reads, fallback=end_hold)
        finally:
            self._queues.wake(keys)
        self._spend.note_settlement()
        if self._backend.durable and balances is not None and self._recovery.is_due(RECOVER_EVERY_S):
            with suppress(StoreError):  # The call is settled, and another can do these chores.
                await self._recovery.run()
                await self._spend.count_some()  # A process that makes only a few calls does its share here.
        return balances or ()

    def _locks_and_reads(
        self, hold_id: str, pot_keys: list[str], log: Append | None
    ) -> tuple[Sequence[str], Sequence[str]]:
        if not self._backend.durable:
            return (), ()
        session = [log.lease.row_key] if log else []
        reads = [OPEN + escape(hold_id), *session]
        for key in pot_keys:
            reads += (TICKETS + key, *rows_read_for(key))
        return [*hold_locks(hold_id, pot_keys), *session], reads

    async def _void_unsent(self, hold_id: str, pot_keys: list[str], *, wait: bool) -> None:
        """Void a hold that its caller will never hear of."""
        void = partial(post_settlement, hold_id=hold_id, settlement=NEVER_SENT)
        locks = hold_locks(hold_id, pot_keys)
        if wait:
            with suppress(StoreError):
                await self._backend.save(void, locks=locks, fallback=void, wait_out_failure=False)
        else:
            self._backend.run_later(void, locks=locks)
        self._queues.wake(pot_keys)


class _Reservation:
    """One request for a hold. `run` is tried until it gives the hold or raises."""

    def __init__(self, request: HoldRequest, waiter: Waiter, *, log: Append | None, log_if_refused: bool) -> None:
        self._request = request
        self._waiter = waiter
        self._log = log
        self._log_if_refused = log_if_refused
        self._pots = distinct(request.pots)
        self.pot_keys = [pot.key for pot in self._pots]
        self.may_have_hold = False

    def run(self, tx: Transaction) -> Hold | None:
        """Take the hold, or else a place in the queue of each pot that is too full for now."""
        request, waiter = self._request, self._waiter
        if waiter.has_left:
            return None
        if self._log and self._log_if_refused:
            write_log(tx, self._log)
        if held := tx.get(OPEN + escape(request.id), HoldInfo):  # A commit went through, but its answer was lost.
            return self._hold(held.output_tokens, held.request_hash)._replace(amount=held.amount)
        if self.may_have_hold:  # Or we were away for so long that another process has given that hold up.
            post_settlement(tx, request.id, NEVER_SENT)
        for pot in request.pots:
            if pot.budget:
                check_still_declared(tx, pot.budget)
        balances = [balance_of(tx, pot) for pot in self._pots]
        output_tokens, crowded = grant(request, balances)
        if blocked := [each for each in balances if waiter.is_behind(tx, each.pot) or each.pot in crowded]:
            if not request.wait:
                raise refusal(request, blocked[0])
            # Only these queues: a user who waits for their own pot must not hold up a pot that everyone shares.
            waiter.join(tx, [balance.pot for balance in blocked])
            return None
        if self._log and not self._log_if_refused:
            write_log(tx, self._log)
        hold = self._hold(output_tokens, request.request_hash(output_tokens))
        post_hold(tx, request, hold, balances)
        self.may_have_hold = True
        waiter.pass_tickets_on(tx)
        return hold

    def _hold(self, output_tokens: int, request_hash: str) -> Hold:
        return Hold(
            id=self._request.id,
            amount=self._request.amount_for(output_tokens),
            output_tokens=output_tokens,
            request_hash=request_hash,
            pots=self._pots,
        )
