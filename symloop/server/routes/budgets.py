"""Budgets. A user sees their own pots. Only the admin sees the rest, sets limits and reconciles."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict

from symloop.budget import Balance, Limit
from symloop.money import Amount
from symloop.server.client_request import usd_text
from symloop.server.problems import Problem, parse_body
from symloop.server.routes.access import ADMIN_ONLY, AsUser, TheService
from symloop.store import HoldInfo

Json = dict[str, Any]
PageSize = Annotated[int, Query(ge=1, le=1000)]

router = APIRouter(prefix="/api")


class Amounts(BaseModel):
    """A unit that is left out stays as it is."""

    model_config = ConfigDict(strict=True, extra="forbid")

    usd: str | int | float | None = None
    tokens: int | None = None


class NewLimit(Amounts):
    """A budget's limit, for everyone or for one user."""

    user: str | None = None


@router.get("/user/budgets")
async def own_budgets(user: AsUser, service: TheService) -> Json:
    """The balances of the user's own pots."""
    return {"balances": [_balance(balance) for balance in await service.store.balances(user=user.id)]}


@router.get("/budgets", dependencies=ADMIN_ONLY)
async def budgets(service: TheService, after: str = "", limit: PageSize = 100) -> Json:
    """Every limit, and a page of the balances."""
    balances = await service.store.balances(after=after, limit=limit + 1)
    return {
        "limits": [_limit(each) for each in await service.store.limits()],
        "balances": [_balance(balance) for balance in balances[:limit]],
        "has_more": len(balances) > limit,
    }


@router.put("/budgets/{name:path}", dependencies=ADMIN_ONLY)
async def set_limit(name: str, request: Request, service: TheService) -> Json:
    """Change the limit of a budget that exists."""
    body = parse_body(NewLimit, await request.body())
    if not await service.store.limits(name):  # A mistyped name must not look like a lowered limit.
        raise Problem(404, f"There is no budget named {name!r:.100}.")
    return _limit(await service.store.set_limit(name, **body.model_dump(exclude_unset=True)))


@router.get("/holds", dependencies=ADMIN_ONLY)
async def holds(service: TheService, uncertain: bool = False, after: str = "", limit: PageSize = 100) -> Json:
    """A page of the open holds, or of the uncertain charges."""
    found = await service.store.holds(uncertain=uncertain, after=after, limit=limit + 1)
    return {"holds": [_hold(hold) for hold in found[:limit]], "has_more": len(found) > limit}


@router.post("/holds/{hold_id}/reconcile", dependencies=ADMIN_ONLY)
async def reconcile(hold_id: str, request: Request, service: TheService) -> Json:
    """Replace an uncertain charge with what the provider billed."""
    body = parse_body(Amounts, await request.body())
    return _amount(await service.store.reconcile(hold_id, usd=body.usd, tokens=body.tokens))


def _limit(limit: Limit) -> Json:
    scope = {"name": limit.name, "user": limit.user, "per": limit.per, "period": limit.period}
    return scope | {"usd": usd_text(limit.limit_pico), "tokens": limit.limit_tokens}


def _balance(balance: Balance) -> Json:
    return {
        "pot": balance.pot,
        "label": balance.label,
        "limit": {"usd": usd_text(balance.limit_pico), "tokens": balance.limit_tokens},
        "spent": _amount(balance.spent),
        "held": _amount(balance.held),
        "uncertain": _amount(balance.uncertain),
        "used": balance.used,
    }


def _hold(hold: HoldInfo) -> Json:
    fields = ("id", "pots", "model", "purpose", "reserved_at", "reason")
    return {name: getattr(hold, name) for name in fields} | _amount(hold.amount)


def _amount(amount: Amount) -> Json:
    return {"usd": usd_text(amount.pico), "tokens": amount.tokens}
