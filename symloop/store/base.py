"""The store as callers see it, with what an operator does: limits, balances, corrections and audits."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from heapq import merge
from itertools import islice
from types import EllipsisType

from symloop.budget import Balance, Budget, Limit, Settlement
from symloop.budget.pot_keys import escape, is_current, parts_of, pot_key
from symloop.budget.pots import Per, Period, parse_limits, topped_up
from symloop.errors import ConfigError
from symloop.money import Amount, Dollars, to_usd
from symloop.store import postings
from symloop.store.audit import Report, audit
from symloop.store.chain import LedgerEntry
from symloop.store.engine import LAST_POSITION, Transaction
from symloop.store.keys import parse_public_key
from symloop.store.ledger import Ledger
from symloop.store.postings import LIMIT, OPEN, POT, UNCERTAIN, HoldInfo, limit_key
from symloop.store.sessions import Sessions


class Store(Ledger, Sessions):
    """A ledger, sessions and settings. Any thread and any event loop may use it."""

    async def set_limit(
        self,
        name: str,
        *,
        user: str | None = None,
        usd: Dollars | EllipsisType | None = ...,
        tokens: int | EllipsisType | None = ...,
        per: Per | EllipsisType | None = ...,
        period: Period | EllipsisType | None = ...,
    ) -> Limit:
        """Create or change a named limit, or one user's. What is left out stays as it is, and None removes it."""
        if user is not None and (per, period) != (..., ...):
            raise ConfigError("per and period belong to the whole budget. Set them without a user.")

        def change(old: Limit | None) -> Limit:
            old = old or Limit(name, None, None, None, None, None)
            new = Budget(
                to_usd(old.limit_pico) if usd is ... else usd,
                old.limit_tokens if tokens is ... else tokens,
                name,
                old.per if per is ... else per,
                old.period if period is ... else period,
            )
            if new.usd is None and new.tokens is None:
                raise ConfigError(f"Budget {name!r} would have no limit. Give usd, tokens or both.")
            return Limit(name, user, new.per, new.period, *parse_limits(new.usd, new.tokens))

        return await self._change_limit(name, user, change, "set")

    async def top_up(
        self, name: str, *, user: str | None = None, usd: Dollars | None = None, tokens: int | None = None
    ) -> Limit:
        """Raise a named limit, or one user's, by this much. A periodic limit stays raised in later periods."""

        def change(old: Limit | None) -> Limit:
            if old is None:
                raise ConfigError(f"The store has no budget named {name!r}. Create it with `symloop budget set`.")
            return Limit(name, user, old.per, old.period, *topped_up(old.limit_pico, old.limit_tokens, usd, tokens))

        return await self._change_limit(name, user, change, "top_up")

    async def limits(self, name: str | None = None) -> list[Limit]:
        """Named limits, each followed by those of single users."""
        prefix = LIMIT if name is None else limit_key(name)
        return await self._run(lambda tx: [limit for _, limit in tx.scan(prefix, Limit)])

    async def balances(
        self, *, name: str | None = None, user: str | None = None, past: bool = False, after: str = "", limit: int = 100
    ) -> list[Balance]:
        """Pots in the order of their keys, from the one `after`. `past` adds the days and months that are over."""
        await self._reap()
        wanted = {field: escape(value) for field, value in (("user", user), ("name", name)) if value is not None}

        def work(tx: Transaction) -> list[Balance]:
            prefix = POT if user is None else f"{POT}user={wanted['user']}"
            rows = tx.scan(prefix, Balance, POT + after, "" if name is None else f"name={wanted['name']}")
            unused = sorted(pot for pot in _unused_pots(tx, user) if pot.pot > after)
            found = (
                postings.with_stored_limit(tx, balance)
                for balance in merge((row._replace(totals=tuple(row.totals)) for _, row in rows), unused)
                if wanted.items() <= parts_of(balance.pot).items() and (past or is_current(balance.pot, tx.now))
            )
            return list(islice(found, limit))

        return await self._run(work)

    async def holds(self, *, uncertain: bool = False, after: str = "", limit: int = 100) -> list[HoldInfo]:
        """The open holds, or the uncertain ones, from the id `after`."""
        await self._reap()
        prefix = UNCERTAIN if uncertain else OPEN
        return await self._run(
            lambda tx: [hold for _, hold in islice(tx.scan(prefix, HoldInfo, prefix + escape(after)), limit)]
        )

    async def reconcile(self, hold_id: str, *, usd: Dollars | None = None, tokens: int | None = None) -> Amount:
        """Settle an uncertain hold at what the provider billed. A unit that is left out stays as it was charged."""
        pico, tokens = parse_limits(usd, tokens)
        await self._reap()

        def find(tx: Transaction) -> HoldInfo:
            if hold := tx.get(UNCERTAIN + escape(hold_id), HoldInfo):
                return hold
            raise ConfigError(f"No uncertain hold has the id {hold_id!r}. It is unknown, still open or settled.")

        def work(tx: Transaction) -> Amount:
            hold = find(tx)
            amount = Amount(hold.pico if pico is None else pico, hold.tokens if tokens is None else tokens)
            postings.post_settlement(tx, hold_id, Settlement("settled", amount, reason="reconciled"))
            return amount

        return await self._run(work, (await self._run(find)).locks, (), "unless it may have committed")

    async def entries(
        self, *, after: int = 0, before: int = LAST_POSITION, limit: int = 100, newest_first: bool = False
    ) -> list[LedgerEntry]:
        """A page of the entries between two positions."""
        return await self._run(lambda tx: tx.entries(after, before, max(limit, 0), newest_first))

    async def export(self) -> AsyncIterator[LedgerEntry]:
        """Every entry, oldest first, in bounded memory."""
        # An entry can commit after one with a later position. A snapshot has none of those pending.
        end = await asyncio.to_thread(self._last_position)
        after = 0
        while page := await self.entries(after=after, before=end + 1, limit=1000):
            for entry in page:
                yield entry
            after = page[-1].position

    async def verify(self, *, keys: Iterable[str] | None = None, head: str | None = None) -> Report:
        """Check every entry and recompute every balance. It writes nothing.

        `keys` are the public keys to trust, in place of this host's. `head` comes from an earlier report.
        """

        def check() -> Report:
            trusted = self._trusted_keys() if keys is None else {parse_public_key(key, "A key") for key in keys}
            with self._snapshot() as snapshot:
                return audit(snapshot, trusted, head)

        return await asyncio.to_thread(check)

    async def ping(self) -> None:
        """Raise `StoreError` unless the store answers."""
        await self._run(lambda tx: tx.entries(0, 0, 1, False))

    def forget_with(self, owner: object, *, run: str | None = None, session: str | None = None) -> None:
        """Let the memory store drop a run's or a session's pots once `owner` is collected."""

    @abstractmethod
    async def rotate_key(self) -> str:
        """Sign with a new key from now on, and return its public key."""

    @abstractmethod
    async def close(self) -> None:
        """Finish what is queued and let go of threads and connections. Using the store again opens it again."""

    @abstractmethod
    def _trusted_keys(self) -> set[str]: ...

    def _last_position(self) -> int:
        with self._snapshot() as snapshot:
            return max((entry.position for entry in snapshot.tx.entries(0, LAST_POSITION, 1, True)), default=0)

    async def _change_limit(
        self, name: str, user: str | None, change: Callable[[Limit | None], Limit], reason: str
    ) -> Limit:
        def work(tx: Transaction) -> Limit:
            everyone = tx.get(limit_key(name), Limit)
            if user is not None and not (user and everyone and everyone.per == "user"):
                raise ConfigError(
                    f'User {user!r} has no pot in budget {name!r}. It needs an id, and a budget with per="user".'
                )
            return postings.post_limit(tx, change(tx.get(limit_key(name, user), Limit) or everyone), reason)

        return await self._run(work, [limit_key(name)], (), "unless it may have committed")


def _unused_pots(tx: Transaction, user: str | None) -> Iterator[Balance]:
    """The pots that named limits stand for now, where nothing has been charged yet."""
    for _, limit in tx.scan(LIMIT, Limit):
        owner = limit.user or user
        if limit.user and user:
            continue  # The limit for everyone yields this user's pot.
        if limit.per is None or (limit.per == "user" and owner):
            key = pot_key(limit.per, owner or "", f"name={escape(limit.name)}", limit.period, tx.now)
            if tx.get(POT + key, Balance) is None:
                yield Balance(key, limit.limit_pico, limit.limit_tokens)
