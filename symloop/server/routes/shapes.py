"""Query parameters and JSON shapes that several routes share. Dollars are strings, which JSON carries exactly."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any

from fastapi import Query

from symloop.budget import Balance, Limit
from symloop.money import Amount
from symloop.server.dollars import usd_text
from symloop.store import HoldInfo, Spend

Json = dict[str, Any]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
SearchText = Annotated[str, Query(max_length=256)]
Days = Annotated[int, Query(ge=1, le=366)]
"""A number of UTC days, of which today is the last."""


def last_days(count: int) -> list[date]:
    """That many UTC days up to today, the oldest first."""
    today = datetime.now(UTC).date()
    return [today - timedelta(days=ago) for ago in reversed(range(count))]


def left_in(balance: Balance) -> tuple[int | None, int | None]:
    """The picodollars and the tokens that new calls can still reserve. A unit with no limit is None."""
    taken = balance.totals.spent.plus(balance.totals.uncertain).plus(balance.totals.held)
    return (
        None if balance.limit_pico is None else max(0, balance.limit_pico - taken.pico),
        None if balance.limit_tokens is None else max(0, balance.limit_tokens - taken.tokens),
    )


def amount_json(amount: Amount | tuple[int | None, int | None]) -> Json:
    """A charge or a limit, in both units."""
    pico, tokens = amount
    return {"usd": usd_text(pico), "tokens": tokens}


def limit_json(limit: Limit) -> Json:
    """A named budget's limit, for everyone or for one user."""
    scope = {"name": limit.name, "user": limit.user, "per": limit.per, "period": limit.period}
    return scope | amount_json((limit.limit_pico, limit.limit_tokens))


def balance_json(balance: Balance) -> Json:
    """A pot, with its limit and all that counts against it."""
    parts = balance.parts
    return {
        "pot": balance.pot,
        "label": balance.label,
        "name": parts.name or parts.agent,
        "period": parts.period,
        "resets_at": parts.resets_at,
        "limit": amount_json((balance.limit_pico, balance.limit_tokens)),
        "spent": amount_json(balance.spent),
        "held": amount_json(balance.held),
        "uncertain": amount_json(balance.uncertain),
        "left": amount_json(left_in(balance)),
        "used": balance.used,
    }


def hold_json(hold: HoldInfo) -> Json:
    """An open hold, or an uncertain charge."""
    fields = ("id", "pots", "model", "purpose", "reserved_at", "reason", "agent", "user")
    return {name: getattr(hold, name) for name in fields} | amount_json(hold.amount)


def spend_json(lines: Sequence[Spend]) -> Json:
    """Lines of a spend report, added up."""
    return {
        "calls": sum(line.calls for line in lines),
        "tokens": sum(line.spent_tokens for line in lines),
        "cost_usd": usd_text(sum(line.spent_pico for line in lines)),
        "saved_usd": usd_text(sum(line.saved_pico for line in lines)),
        "uncertain_usd": usd_text(sum(line.uncertain_pico for line in lines)),
    }
