"""A budget as the user declares it, and the pot that it stands for in one run at one time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal
from weakref import WeakValueDictionary

from symloop.budget.pot_keys import escape, pot_key
from symloop.budget.scope import TAG_NAME_RULE, Scope, is_tag_name
from symloop.errors import ConfigError
from symloop.money import Dollars, parse_usd, to_pico, to_usd

Per = str
"""One of "run", "session", "user" or the name of a tag."""
Period = Literal["day", "month"]

MAX_TOKENS = 10**18
MAX_NAME_LENGTH = 200

_live: WeakValueDictionary[str, Budget] = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Pot:
    """One balance that a call is charged to. For a named budget the limits here are those in the code."""

    key: str
    limit_pico: int | None
    limit_tokens: int | None
    budget: Budget | None = field(default=None, compare=False)
    """The budget that it stands for, where this process has one."""


class Budget:
    """A limit in dollars, tokens or both.

    `per` makes a pot for each run, session, user or value of a tag, and `period` one for each UTC day or month.
    Agents and processes share a budget by `name`. Its limit is then kept in the store, where code can lower it and
    only an operator can raise it.

    Without a name, a budget that is divided by user, tag or period belongs to the name of its agent. So does one that
    is declared on an agent with a database. Any other object is a pot of its own.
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
        if per not in (None, "run", "session", "user") and not is_tag_name(per):
            raise ConfigError(
                f'per={per!r} is not known. Use "run", "session", "user" or the name of a tag, or leave it out. '
                f"{TAG_NAME_RULE}"
            )
        if period not in (None, "day", "month"):
            raise ConfigError(f'period={period!r} is not known. Use "day" or "month", or leave it out.')
        self._pico, self._tokens = parse_limits(usd, tokens)
        self.name = name
        self.per = per
        self.period = period
        self.id = os.urandom(12).hex()
        self._agent: str | None = None

    @property
    def usd(self) -> Decimal | None:
        """The limit in dollars, if it has one."""
        return to_usd(self._pico)

    @property
    def tokens(self) -> int | None:
        """The limit in tokens, if it has one."""
        return self._tokens

    @property
    def needs_store(self) -> bool:
        """Whether this budget makes no sense unless it is kept in a store."""
        return self.name is not None or self.period is not None

    def top_up(self, usd: Dollars | None = None, tokens: int | None = None) -> None:
        """Raise the limit by this much."""
        if self.name is not None:
            raise ConfigError(
                f"The limit of budget {self.name!r} lives in the store. "
                f"Raise it with `await store.top_up({self.name!r}, ...)` or `symloop budget set`."
            )
        self._pico, self._tokens = topped_up(self._pico, self._tokens, usd, tokens)

    def belong_to(self, agent: str) -> str:
        """Give this budget to an agent's name, unless it has one already, and return the name that it has.

        One object that several agents use stays one budget, under the name of the first.
        """
        self._agent = self._agent or agent
        return self._agent

    def pot(self, scope: Scope, now: float) -> Pot:
        """The pot that a call is charged to. Raises `ConfigError` if the call lacks the user or tag that it is for."""
        key = pot_key(self.per, self._owner_in(scope), self._identity_in(scope), self.period, now)
        return Pot(key=key, limit_pico=self._pico, limit_tokens=self._tokens, budget=self)

    def to_json(self) -> dict[str, Any]:
        """This budget as a session keeps it, so that a resumed run is still under it."""
        _live.setdefault(self.id, self)
        return {"id": self.id, "agent": self._agent, **self._arguments()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Budget:
        """The budget that was saved: the very object if this process still has it, so that its top-ups count."""
        if "job" in saved:
            return job_budget(saved["job"], usd=saved.get("usd"), tokens=saved.get("tokens"))
        budget = cls(**{key: saved.get(key) for key in ("usd", "tokens", "name", "per", "period")})
        budget.id, budget._agent = saved["id"], saved.get("agent")
        return _live.setdefault(budget.id, budget)

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{key}={value!r}' for key, value in self._arguments().items())})"

    def _owner_in(self, scope: Scope) -> str:
        if self.per is None:
            return ""
        if self.per in ("run", "session"):
            return scope.run if self.per == "run" else scope.session
        if owner := scope.user if self.per == "user" else scope.tags.get(self.per):
            return owner
        argument = "user=..." if self.per == "user" else f'tags={{"{self.per}": ...}}'
        raise ConfigError(
            f"{self!r} is kept for each {self.per}, but this run has none. "
            f"Pass {argument} with the call, or under a Meter to `with meter.scope(...)` around it."
        )

    def _identity_in(self, scope: Scope) -> str:
        """The part of a pot's key that tells this budget from others."""
        if self.name is not None:
            return f"name={escape(self.name)}"
        if self.per in ("run", "session"):
            return ""  # A resumed run may bring a new object, and must find the same pot.
        is_divided = bool(self.per or self.period)
        if scope.agent is not None and (is_divided or (scope.declared and scope.durable)):
            return f"agent={escape(self.belong_to(scope.agent))}"
        return "" if is_divided and scope.durable else f"object={self.id}"

    def _arguments(self) -> dict[str, Any]:
        usd = None if self.usd is None else f"{self.usd:f}"
        arguments = {"usd": usd, "tokens": self.tokens, "name": self.name, "per": self.per, "period": self.period}
        return {key: value for key, value in arguments.items() if value is not None}


class _JobBudget(Budget):
    def __init__(self, job: str, *, usd: Dollars | None, tokens: int | None) -> None:
        super().__init__(tokens=0)
        self._pico, self._tokens = parse_limits(usd, tokens)
        self._job = job

    @property
    def needs_store(self) -> bool:
        return True

    def pot(self, scope: Scope, now: float) -> Pot:
        return Pot(key=f"job={escape(self._job)}", limit_pico=self._pico, limit_tokens=self._tokens, budget=self)

    def to_json(self) -> dict[str, Any]:
        return self._arguments()

    def _arguments(self) -> dict[str, Any]:
        return {"job": self._job, **super()._arguments()}


def job_budget(job: str, usd: Dollars | None = None, tokens: int | None = None) -> Budget:
    """The budget of a named job: one pot in every process, under whatever limit the code gives now, or none."""
    return _JobBudget(job, usd=usd, tokens=tokens)


def parse_limits(usd: Dollars | None, tokens: int | None) -> tuple[int | None, int | None]:
    """Picodollars and tokens, each None where it was not given."""
    if tokens is not None and not (type(tokens) is int and 0 <= tokens <= MAX_TOKENS):
        raise ConfigError(f"tokens={tokens!r} is not a count. Write an integer from 0 to 10**18, such as 100_000.")
    return None if usd is None else to_pico(parse_usd(usd)), tokens


def topped_up(
    limit_pico: int | None, limit_tokens: int | None, usd: Dollars | None, tokens: int | None
) -> tuple[int | None, int | None]:
    """The two limits, each raised by the amount that is given for it."""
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
