"""Reserving and settling: the two writes around every paid call."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from symloop.budget import Balance, Exhausted, Hold, HoldRequest, Limit, Pot, Settlement
from symloop.budget.pot_keys import escape
from symloop.budget.reservation import distinct, grant
from symloop.errors import ConfigError, StoreError
from symloop.money import NOTHING
from symloop.store import postings
from symloop.store.engine import Engine, Transaction
from symloop.store.line import Turn, tickets_key
from symloop.store.postings import OPEN, POT, HoldInfo, Undeclared, hold_locks
from symloop.store.sessions import Append, write_log

# How often to look for the holds of dead processes: in passing, and when holds stand in the way.
REAP_EVERY_S, REAP_WHILE_WAITING_S = 10.0, 0.5

_NEVER_SENT = Settlement("voided", NOTHING, reason="not_sent")


class Ledger(Engine):
    _reaped_at = -REAP_EVERY_S

    async def reserve(self, ask: HoldRequest, log: Append | None = None) -> Hold:
        """Hold the worst case in every pot, waiting in line if only other holds are in the way.

        `log` is saved first, whether or not the hold is granted. Raises `Exhausted` if it never can be.
        """
        attempt = _Reservation(ask, log, Turn(self._lines))
        keys = attempt.keys
        locks, reads = self._footprint(ask.id, keys, log)
        try:
            while True:
                try:
                    if hold := await self._run(attempt.run, locks, reads):
                        return hold
                except Undeclared as missing:
                    await self._declare(missing.pot)
                else:
                    await self._reap(unless_within_s=REAP_WHILE_WAITING_S)
                    await attempt.turn.wait()
                attempt.log = None
        except BaseException as error:
            if attempt.may_hold:
                await self._take_back(ask.id, keys, wait=isinstance(error, asyncio.CancelledError))
            raise
        finally:
            self._leave(attempt.turn)

    async def settle(self, hold: Hold, ending: Settlement, log: Append | None = None) -> tuple[Balance, ...]:
        """End a hold and save `log`, together. Neither a cancellation nor a failure of the log loses the charge."""

        def work(tx: Transaction) -> tuple[Balance, ...]:
            postings.post_settlement(tx, hold.id, ending)
            if log:
                write_log(tx, log)
            return tuple([postings.balance_of(tx, pot) for pot in hold.pots])

        keys = [pot.key for pot in hold.pots]
        try:
            balances = await self._run(work, *self._footprint(hold.id, keys, log), "until done")
        except BaseException as error:
            if self.durable and isinstance(error, StoreError | asyncio.CancelledError):
                self._end_later(hold.id, keys, ending)  # A cancellation can hide a failure.
            raise
        finally:
            self._lines.wake(keys)
        if self.durable:
            with suppress(StoreError):
                await self._reap(unless_within_s=REAP_EVERY_S)
        return balances

    def _footprint(self, hold_id: str, keys: list[str], log: Append | None) -> tuple[Sequence[str], Sequence[str]]:
        """What a reservation or a settlement locks, and what it reads."""
        if not self.durable:
            return (), ()
        session = [log.lease.row_key] if log else []
        reads = [OPEN + escape(hold_id), *session]
        for key in keys:
            reads += (POT + key, tickets_key(key), *postings.limit_keys(key))
        return [*hold_locks(hold_id, keys), *session], reads

    async def _declare(self, pot: Pot) -> None:
        budget, name = pot.budget, pot.budget.name or ""
        key = postings.limit_key(name)

        def work(tx: Transaction) -> None:
            if tx.get(key, Limit):
                return
            if pot.limit_pico is None and pot.limit_tokens is None:
                raise ConfigError(
                    f"The store has no budget named {name!r}. Give it a limit in code, or with `symloop budget set`."
                )
            limit = Limit(name, None, budget.per, budget.period, pot.limit_pico, pot.limit_tokens)
            postings.post_limit(tx, limit, "created")

        await self._run(work, [key], [key])

    async def _take_back(self, hold_id: str, keys: list[str], wait: bool) -> None:
        """Void a hold that its caller will never hear of."""
        voided = False
        try:
            if wait:
                with suppress(StoreError):
                    void = partial(postings.post_settlement, hold_id=hold_id, ending=_NEVER_SENT)
                    await self._run(void, hold_locks(hold_id, keys))
                    voided = True
        finally:
            if not voided:
                self._end_later(hold_id, keys, _NEVER_SENT)
            self._lines.wake(keys)

    def _end_later(self, hold_id: str, keys: list[str], ending: Settlement) -> None:
        self._run_later(partial(postings.post_settlement, hold_id=hold_id, ending=ending), hold_locks(hold_id, keys))

    async def _reap(self, unless_within_s: float = 0.0) -> None:
        """End the holds of dead processes as uncertain: their requests may have been billed."""
        if time.monotonic() - self._reaped_at < unless_within_s:
            return
        self._reaped_at = time.monotonic()
        if abandoned := await self._run(_abandoned):
            await asyncio.gather(*(self._run(partial(_give_up, hold), hold.locks) for hold in abandoned))
            self._lines.wake({key for hold in abandoned for key in hold.pots})


class _Reservation:
    def __init__(self, ask: HoldRequest, log: Append | None, turn: Turn) -> None:
        self.ask = ask
        self.log = log
        self.turn = turn
        self.pots = distinct(ask.pots)
        self.keys = [pot.key for pot in self.pots]
        self.may_hold = False
        self._loop = asyncio.get_running_loop()

    def run(self, tx: Transaction) -> Hold | None:
        """Take the hold, or a place in line."""
        ask = self.ask
        if self.log:
            write_log(tx, self.log)
        if held := tx.get(OPEN + escape(ask.id), HoldInfo):  # A commit went through, but its answer was lost.
            return Hold(ask.id, held.amount, held.output_tokens, held.request_hash, self.pots)
        if self.may_hold:  # Or we were away for so long that another process has given that hold up.
            postings.post_settlement(tx, ask.id, _NEVER_SENT)
        for pot in ask.pots:
            postings.check_declared(tx, pot)
        balances = [postings.balance_of(tx, pot) for pot in self.pots]
        output_tokens, crowded = grant(ask, balances)
        if blocked := [each for each in balances if self.turn.is_behind(tx, each.pot) or each.pot in crowded]:
            if not ask.wait:
                raise Exhausted(blocked[0])
            # Only these lines: a user who waits for their own pot must not hold up a pot that everyone shares.
            self.turn.join(tx, [balance.pot for balance in blocked], self._loop)
            return None
        amount = ask.fixed.plus(ask.per_output_token, output_tokens)
        hold = Hold(ask.id, amount, output_tokens, ask.request_hash(output_tokens), self.pots)
        postings.post_hold(tx, ask, hold, balances)
        self.may_hold = True
        self.turn.hand_on(tx)
        return hold


def _abandoned(tx: Transaction) -> list[HoldInfo]:
    holds = [hold for _, hold in tx.scan(OPEN, HoldInfo)]
    dead = {writer for writer in {hold.writer for hold in holds} if not tx.is_alive(writer)}
    return [hold for hold in holds if hold.writer in dead]


def _give_up(hold: HoldInfo, tx: Transaction) -> None:
    if tx.get(OPEN + escape(hold.id), HoldInfo):
        postings.post_settlement(tx, hold.id, Settlement("uncertain", hold.amount, reason="process_died"))
