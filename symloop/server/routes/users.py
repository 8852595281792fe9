"""The admin's list of users, and what the admin can do to one. A user's id may have any character, so it is a query."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query, Response

from symloop.budget import Balance
from symloop.conversation import MAX_ID_CHARS
from symloop.server.routes.access import ADMIN_ONLY, TheService
from symloop.server.routes.shapes import (
    Days,
    Json,
    Offset,
    PageSize,
    SearchText,
    amount_json,
    last_days,
    left_in,
    limit_json,
    spend_json,
)
from symloop.server.service import USER_BUDGET_NAME
from symloop.store import Spend

UserId = Annotated[str, Query(min_length=1, max_length=MAX_ID_CHARS)]
Column = Literal["user", "calls", "saved", "cost", "limit", "left"]

router = APIRouter(prefix="/api/users", dependencies=ADMIN_ONLY)


class _Row(NamedTuple):
    user: str
    spend: list[Spend]
    """One line, or none for a user who made no call."""
    pot: Balance
    """Today's, in the budget that each user has."""


def _unlimited_last(amounts: tuple[int | None, int | None]) -> list[float]:
    return [math.inf if amount is None else amount for amount in amounts]


_SORT_KEYS: dict[Column, Callable[[_Row], str | int | list[float]]] = {
    "user": lambda row: row.user.casefold(),
    "calls": lambda row: sum(line.calls for line in row.spend),
    "saved": lambda row: sum(line.saved_pico for line in row.spend),
    "cost": lambda row: sum(line.spent_pico for line in row.spend),
    "limit": lambda row: _unlimited_last((row.pot.limit_pico, row.pot.limit_tokens)),
    "left": lambda row: _unlimited_last(left_in(row.pot)),
}


@router.get("")
async def list_users(
    service: TheService,
    days: Days = 1,
    q: SearchText = "",
    sort: Column = "cost",
    order: Literal["asc", "desc"] = "desc",
    offset: Offset = 0,
    limit: PageSize = 100,
) -> Json:
    """A page of the users who spent in the last `days` or have a limit of their own. A search finds any user."""
    store, wanted = service.store, q.strip().casefold()
    lines = await store.spend("user", since=last_days(days)[0])
    earlier = await store.spend("user") if wanted else []
    limits = await store.limits()
    balances = await store.balances(name=USER_BUDGET_NAME, limit=None)

    def page() -> Json:
        spend = {line.value: [line] for line in lines}
        pots = {balance.parts.owner: balance for balance in balances}
        with_own_limit = {each.user for each in limits}
        default = next(each for each in limits if (each.name, each.user) == (USER_BUDGET_NAME, None))
        unused = Balance("", default.limit_pico, default.limit_tokens)
        known = spend.keys() | with_own_limit | {line.value for line in earlier}
        users = sorted(user for user in known if user and wanted in user.casefold())
        rows = [_Row(user, spend.get(user, []), pots.get(user, unused)) for user in users]
        rows.sort(key=_SORT_KEYS[sort], reverse=order == "desc")
        rows.sort(key=lambda row: row.user.casefold() != wanted)  # An exact match comes first.
        shown = [
            _row_json(row) | {"has_own_limit": row.user in with_own_limit} for row in rows[offset : offset + limit]
        ]
        return {"users": shown, "total": len(rows)}

    return await asyncio.to_thread(page)  # With many users, this would delay other requests.


@router.get("/details")
async def user_details(user: UserId, service: TheService) -> Json:
    """The limits that apply to a user, how many sessions they have, and when their tokens were revoked."""
    # A user's own limit comes after the one for everyone, and so replaces it.
    limits = {
        each.name: each for each in await service.store.limits() if each.per == "user" and each.user in (None, user)
    }
    _, sessions = await service.store.find_sessions(user, limit=0)
    return {
        "user": user,
        "limits": list(map(limit_json, limits.values())),
        "sessions": sessions,
        "revoked_at": await service.revocations.revoked_at(user),
    }


@router.delete("/tokens")
async def revoke_tokens(user: UserId, service: TheService) -> Json:
    """End every token that the user has now."""
    return {"revoked_at": await service.revocations.revoke(user)}


@router.delete("/revocation")
async def lift_revocation(user: UserId, service: TheService) -> Response:
    """Accept the user's earlier tokens again."""
    await service.revocations.lift(user)
    return Response(status_code=204)


@router.delete("/data")
async def delete_data(user: UserId, service: TheService) -> Json:
    """Delete all of the user's sessions and preferences. Their charges and limits stay."""
    return {"deleted_sessions": await service.delete_user(user)}


def _row_json(row: _Row) -> Json:
    pot = row.pot
    return {
        "user": row.user,
        **spend_json(row.spend),
        "limit": amount_json((pot.limit_pico, pot.limit_tokens)),
        "left": amount_json(left_in(pot)),
        "used": pot.used,
    }
