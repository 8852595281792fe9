"""Reading balances: a pot's stored totals, under the limit that applies to it now."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from heapq import merge
from itertools import islice

from symloop.budget import Balance, Limit, Pot
from symloop.budget.balance import NO_TOTALS
from symloop.budget.pot_keys import current_windows, escape, parts_of, pot_key, shared_predecessor
from symloop.store.backends.backend import Transaction
from symloop.store.rows import LIMIT, POT


def balance_of(tx: Transaction, pot: Pot) -> Balance:
    """The balance that a call on this pot is judged by."""
    stored = tx.get(POT + pot.key, Balance)
    balance = Balance(pot.key, pot.limit_pico, pot.limit_tokens, stored.totals if stored else NO_TOTALS)
    return _as_it_applies(tx, balance, limits=None)


def rows_read_for(key: str) -> list[str]:
    """The keys of the rows that `balance_of` reads for this pot."""
    predecessor = shared_predecessor(key)
    return [POT + key, *_limit_keys(key), *([POT + predecessor] if predecessor else ())]


def list_balances(
    tx: Transaction, *, name: str | None, user: str | None, past: bool, after: str, limit: int | None
) -> list[Balance]:
    """A page of pots in the order of their keys. `Store.balances` documents the arguments."""
    wanted = {field: escape(value) for field, value in (("user", user), ("name", name)) if value is not None}
    prefix = POT if user is None else f"{POT}user={wanted['user']}"
    containing = "" if name is None else f"name={wanted['name']}"
    limits = dict(tx.scan(LIMIT if name is None else f"{LIMIT}{wanted['name']}/", Limit))
    windows = [None] if past else current_windows(tx.now)
    scans = [tx.scan(prefix, Balance, after=POT + after, containing=containing, window=each) for each in windows]
    unused = sorted((POT + pot.pot, pot) for pot in _implied_pots(limits, user, tx.now) if pot.pot > after)
    found = _first_of_each_key(merge(*scans, unused, key=lambda keyed: keyed[0]))
    matching = (balance for balance in found if wanted.items() <= parts_of(balance.pot).items())
    return [_as_it_applies(tx, balance, limits) for balance in islice(matching, limit)]


def _as_it_applies(tx: Transaction, balance: Balance, limits: dict[str, Limit] | None) -> Balance:
    """The balance with its stored limit, if it is a named budget's, and with what it inherits from format 1."""
    for key in _limit_keys(balance.pot):
        if limit := tx.get(key, Limit) if limits is None else limits.get(key):
            return Balance(balance.pot, limit.limit_pico, limit.limit_tokens, balance.totals)
    if (predecessor := shared_predecessor(balance.pot)) and (earlier := tx.get(POT + predecessor, Balance)):
        return balance._replace(totals=balance.totals.plus(earlier.totals))
    return balance


def _limit_keys(key: str) -> tuple[str, ...]:
    """Where a pot's limit may be stored: for its user, then for everyone."""
    return _named_limit_keys(key) if "name=" in key else ()


@lru_cache(maxsize=256)
def _named_limit_keys(key: str) -> tuple[str, ...]:
    parts = parts_of(key)
    if "name" not in parts:  # A tag such as `hostname=` only looks like it.
        return ()
    everyone = f"{LIMIT}{parts['name']}/"
    return (everyone + parts["user"], everyone) if "user" in parts else (everyone,)


def _implied_pots(limits: dict[str, Limit], user: str | None, now: float) -> Iterator[Balance]:
    """The pots that named limits stand for now, as they are before anything is charged to them."""
    for limit in limits.values():
        owner = user or limit.user
        if limit.per is None or (limit.per == "user" and owner):
            key = pot_key(limit.per, owner or "", f"name={escape(limit.name)}", limit.period, now)
            yield Balance(key, None, None)


def _first_of_each_key(ordered: Iterator[tuple[str, Balance]]) -> Iterator[Balance]:
    last_key = None
    for key, balance in ordered:
        if key != last_key:
            yield balance
        last_key = key
