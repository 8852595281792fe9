"""A budget as the user declares it, and the pot that it stands for in one run at one time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from symloop.budget.pot_keys import escape, pot_key
from symloop.errors import ConfigError
from symloop.money import Dollars, parse_usd, to_pico, to_usd

Per = Literal["run", "session", "user"]
Period = Literal["day", "month"]

MAX_TOKENS = 10**18
MAX_NAME_LENGTH = 200

_live: WeakValueDictionary[str, Budget] = WeakValueDictionary()


class Scope(NamedTuple):
    """Whom a call is for. `durable` says whether the store outlives the process."""

    run: str
    session: str
    user: str | None
    durable: bool


@dataclass(frozen=True, slots=True)
class Pot:
    """One balance that a call is charged to. A named pot's limits here only seed those in the store."""

    key: str
    limit_pico: int | None
    limit_tokens: int | None
    budget: Budget = field(compare=False)


class Budget:
    """A limit in dollars, tokens or both.

    One object is one pot. `per` makes a pot for each run, session or user, and `period` one for each UTC day or
    month. Processes share a budget by `name`: the first to use it stores the limit, and code never changes it again.
    """

    def __init__(
        self,
        usd: Dollars | None = None,
        tokens: int | None = None,
        name: str | None = None,
        per: Per | None = None,
        period: Period | None = None,
    ) -> None:
        if usd is None and tokens is None and name is None:
            raise ConfigError('A budget needs a limit. Give usd, tokens or both, such as Budget(usd="0.50").')
        if name is not None and not (isinstance(name, str) and name.strip() and len(name) <= MAX_NAME_LENGTH):
            raise ConfigError(f"name={name!r:.60} cannot name a budget. Use text of 1 to {MAX_NAME_LENGTH} characters.")
        if per not in (None, "run", "session", "user"):
            raise ConfigError(f'per={per!r} is not known. Use "run", "session" or "user", or leave it out.')
        if period not in (None, "day", "month"):
            raise ConfigError(f'period={period!r} is not known. Use "day" or "month", or leave it out.')
        self._pico, self._tokens = parse_limits(usd, tokens)
        self.name = name
        self.per = per
        self.period = period
        self.id = os.urandom(12).hex()

    @property
    def usd(self) -> Decimal | None:
        return to_usd(self._pico)

    @property
    def tokens(self) -> int | None:
        return self._tokens

    @property
    def needs_store(self) -> bool:
        return self.name is not None or self.period is not None

    def top_up(self, usd: Dollars | None = None, tokens: int | None = None) -> None:
        """Raise the limit by this much."""
        if self.name is not None:
            raise ConfigError(
                f"The limit of budget {self.name!r} lives in the store. "
                f"Raise it with `await store.top_up({self.name!r}, ...)` or `symloop budget set`."
            )
        self._pico, self._tokens = topped_up(self._pico, self._tokens, usd, tokens)

    def pot(self, scope: Scope, now: float) -> Pot:
        scope_id = getattr(scope, self.per) if self.per else ""
        if self.per == "user" and not scope_id:
            raise ConfigError(f"{self!r} is kept for each user, but this run has none. Pass user=... with the call.")
        if self.name is not None:
            identity = f"name={escape(self.name)}"
        elif self.per in ("run", "session") or (scope.durable and (self.per or self.period)):
            identity = ""  # A resumed run or a restarted process makes a new object, and must find the same pot.
        else:
            identity = f"object={self.id}"
        return Pot(pot_key(self.per, scope_id, identity, self.period, now), self._pico, self._tokens, self)

    def to_json(self) -> dict[str, Any]:
        _live.setdefault(self.id, self)
        return {"id": self.id, **self._arguments()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Budget:
        """The budget that was saved: the very object if this process still has it, so that its top-ups count."""
        budget = cls(**{key: value for key, value in saved.items() if key != "id"})
        budget.id = saved["id"]
        return _live.setdefault(budget.id, budget)

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{key}={value!r}' for key, value in self._arguments().items())})"

    def _arguments(self) -> dict[str, Any]:
        usd = None if self.usd is None else f"{self.usd:f}"
        arguments = {"usd": usd, "tokens": self.tokens, "name": self.name, "per": self.per, "period": self.period}
        return {key: value for key, value in arguments.items() if value is not None}


def parse_limits(usd: Dollars | None, tokens: int | None) -> tuple[int | None, int | None]:
    """Picodollars and tokens, each None where it was not given."""
    if tokens is not None and not (type(tokens) is int and 0 <= tokens <= MAX_TOKENS):
        raise ConfigError(f"tokens={tokens!r} is not a count. Write an integer from 0 to 10**18, such as 100_000.")
    return None if usd is None else to_pico(parse_usd(usd)), tokens


def topped_up(
    limit_pico: int | None, limit_tokens: int | None, usd: Dollars | None, tokens: int | None
) -> tuple[int | None, int | None]:
    if usd is None and tokens is None:
        raise ConfigError("A top-up needs an amount. Give usd, tokens or both.")
    pico, tokens = parse_limits(usd, tokens)
    return _raised(limit_pico, pico, "usd"), _raised(limit_tokens, tokens, "tokens")


def _raised(limit: int | None, extra: int | None, unit: str) -> int | None:
    if extra is None:
        return limit
    if limit is None:
        raise ConfigError(f"This budget has no limit in {unit} to top up. Top up the unit that it limits.")
    return limit + extra
