"""Named limits, which both the code and an operator can set.

The store remembers the amounts that the code last declared. An amount that is lower than the one before lowers the
limit at once. Any other leaves the limit alone, so an operator's change stands and code can never raise it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from weakref import WeakSet

from symloop.budget import Budget, Limit
from symloop.budget.pot_keys import escape
from symloop.budget.pots import Per, Period, parse_limits, topped_up
from symloop.budget.reservation import tighter_limit
from symloop.errors import ConfigError
from symloop.logs import log
from symloop.money import Dollars, to_usd
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.ledger.postings import post_limit
from symloop.store.rows import DECLARED, LIMIT, DeclaredRow, limit_key


class Limits:
    """The named limits of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Each object is declared once. Otherwise old and new code would take turns during a rolling deployment.
        self.declared: WeakSet[Budget] = WeakSet()
        self._last_warnings: dict[str, tuple[DeclaredRow, Limit]] = {}

    async def declare(self, budget: Budget) -> None:
        if budget.name is None or budget in self.declared:
            return
        name, in_code = budget.name, DeclaredRow(*parse_limits(budget.usd, budget.tokens))
        keys = key, declared_key = limit_key(name), DECLARED + escape(name)

        def unchanged_limit(tx: Transaction) -> Limit | None:
            stored = tx.get(key, Limit)
            if stored:
                stored.check_declared_as(budget)
            return stored if in_code in (tx.get(declared_key, DeclaredRow), (None, None)) else None

        def apply(tx: Transaction) -> Limit:
            if stored := unchanged_limit(tx):
                return stored
            if in_code == (None, None):
                raise _unknown_name(name)
            was = tx.get(key, Limit)
            if was is None:
                limit = Limit(name=name, user=None, per=budget.per, period=budget.period, **in_code._asdict())
            else:
                limit = _lowered(was, in_code=in_code, earlier=tx.get(declared_key, DeclaredRow))
            if limit != was:
                post_limit(tx, was=was, limit=limit, reason="lowered_in_code" if was else "created")
            tx.put(declared_key, in_code)
            return limit

        # Most processes change nothing, and finding that out takes no lock.
        limit = await self._backend.run(unchanged_limit, reads=keys)
        limit = limit or await self._backend.run(apply, locks=[key], reads=keys)
        self.declared.add(budget)
        self._warn_if_higher(budget, in_code, limit)

    async def set(
        self,
        name: str,
        *,
        user: str | None,
        usd: Dollars | EllipsisType | None,
        tokens: int | EllipsisType | None,
        per: Per | EllipsisType | None,
        period: Period | EllipsisType | None,
    ) -> Limit:
        if user is not None and (per, period) != (..., ...):
            raise ConfigError("per and period belong to the whole budget. Set them without a user.")

        def change(old: Limit | None) -> Limit:
            old = old or Limit(name=name, user=None, per=None, period=None, limit_pico=None, limit_tokens=None)
            new = Budget(
                usd=to_usd(old.limit_pico) if usd is ... else usd,
                tokens=old.limit_tokens if tokens is ... else tokens,
                name=name,
                per=old.per if per is ... else per,
                period=old.period if period is ... else period,
            )
            if new.usd is None and new.tokens is None:
                raise ConfigError(f"Budget {name!r} would have no limit. Give usd, tokens or both.")
            pico, count = parse_limits(new.usd, new.tokens)
            return old._replace(user=user, per=new.per, period=new.period, limit_pico=pico, limit_tokens=count)

        return await self._change(name, user, change, reason="set")

    async def top_up(self, name: str, *, user: str | None, usd: Dollars | None, tokens: int | None) -> Limit:
        def change(old: Limit | None) -> Limit:
            if old is None:
                raise ConfigError(f"The store has no budget named {name!r}. Create it with `symloop budget set`.")
            pico, count = topped_up(old.limit_pico, old.limit_tokens, usd, tokens)
            return old._replace(user=user, limit_pico=pico, limit_tokens=count)

        return await self._change(name, user, change, reason="top_up")

    async def remove(self, name: str, *, user: str) -> bool:
        if not user:
            raise ConfigError("Only one user's own limit can be removed. Give that user's id.")

        def work(tx: Transaction) -> bool:
            if was := tx.get(limit_key(name, user), Limit):
                post_limit(tx, was=was, limit=None, reason="removed")
            return was is not None

        return await self._backend.run(work, locks=[limit_key(name)], repeatable=False)

    async def stored(self, name: str | None) -> list[Limit]:
        prefix = LIMIT if name is None else limit_key(name)
        return await self._backend.run(lambda tx: [limit for _, limit in tx.scan(prefix, Limit)])

    async def _change(
        self, name: str, user: str | None, change: Callable[[Limit | None], Limit], *, reason: str
    ) -> Limit:
        def work(tx: Transaction) -> Limit:
            everyone, was = tx.get(limit_key(name), Limit), tx.get(limit_key(name, user), Limit)
            if user is not None and not (user and everyone and everyone.per == "user"):
                raise ConfigError(
                    f'User {user!r} has no pot in budget {name!r}. It needs an id, and a budget with per="user".'
                )
            limit = change(was or everyone)
            post_limit(tx, was=was, limit=limit, reason=reason)
            if everyone is None:  # Code that gives these same amounts later has changed nothing.
                tx.put(DECLARED + escape(name), DeclaredRow(limit.limit_pico, limit.limit_tokens))
            return limit

        return await self._backend.run(work, locks=[limit_key(name)], repeatable=False)

    def _warn_if_higher(self, budget: Budget, in_code: DeclaredRow, limit: Limit) -> None:
        pairs = ((in_code.limit_pico, limit.limit_pico), (in_code.limit_tokens, limit.limit_tokens))
        is_higher = any(wanted is not None and stored is not None and wanted > stored for wanted, stored in pairs)
        if is_higher and self._last_warnings.get(limit.name) != (in_code, limit):
            self._last_warnings[limit.name] = (in_code, limit)
            stored = Budget(usd=to_usd(limit.limit_pico), tokens=limit.limit_tokens)
            advice = "Code never raises a stored limit. Raise it with `symloop budget set` or `store.set_limit`."
            log("warning", "stored_limit_is_lower", in_code=repr(budget), applies=repr(stored), advice=advice)


def check_still_declared(tx: Transaction, budget: Budget) -> None:
    """Raise `ConfigError` if an operator has since divided a named budget into other pots than the code does."""
    if budget.name is not None:
        limit = tx.get(limit_key(budget.name), Limit)
        if limit is None:
            raise _unknown_name(budget.name)
        limit.check_declared_as(budget)


def _lowered(limit: Limit, *, in_code: DeclaredRow, earlier: DeclaredRow | None) -> Limit:
    """The limit, brought down to each amount that the code has lowered or has added."""

    def after(stored: int | None, now: int | None, before: int | None) -> int | None:
        return stored if tighter_limit(now, before) == before else tighter_limit(stored, now)

    earlier = earlier or DeclaredRow(None, None)
    return limit._replace(
        limit_pico=after(limit.limit_pico, in_code.limit_pico, earlier.limit_pico),
        limit_tokens=after(limit.limit_tokens, in_code.limit_tokens, earlier.limit_tokens),
    )


def _unknown_name(name: str) -> ConfigError:
    return ConfigError(
        f"The store has no budget named {name!r}. Give it a limit in code, or with `symloop budget set`."
    )
