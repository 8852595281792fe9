"""The admin's list of users, and what the admin can do to one. A user's id may have any character, so it is a query."""

from __future__ import annotations

import asyncio
import math
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from symloop.budget import Balance, Limit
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
from symloop.store import Store

UserId = Annotated[str, Query(min_length=1, max_length=MAX_ID_CHARS)]
Column = Literal["user", "calls", "saved", "cost", "limit", "left"]

router = APIRouter(prefix="/api/users", dependencies=ADMIN_ONLY)


_MOST_LIMITS_READ = 500
_SPEND_FIELDS = {"calls": "calls", "saved": "saved_pico", "cost": "spent_pico"}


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
    spend = {line.value: line for line in await store.spend("user", since=last_days(days)[0])}
    earlier = {line.value for line in await store.spend("user")} if wanted else set()
    limits = await store.limits()
    with_own_limit = {each.user for each in limits}
    users = sorted(user for user in spend.keys() | with_own_limit | earlier if user and wanted in user.casefold())

    pots = await _daily_pots(store, users, limits) if sort in ("limit", "left") else None

    def sort_key(user: str) -> Any:
        if pots is not None:
            pot = pots[user]
            amounts = left_in(pot) if sort == "left" else (pot.limit_pico, pot.limit_tokens)
            return [math.inf if amount is None else amount for amount in amounts]
        return user.casefold() if sort == "user" else getattr(spend.get(user), _SPEND_FIELDS[sort], 0)

    users.sort(key=sort_key, reverse=order == "desc")
    users.sort(key=lambda user: user.casefold() != wanted)  # An exact match comes first.
    shown = users[offset : offset + limit]
    shown_pots = pots or await _daily_pots(store, shown, limits)
    rows = [
        {"user": user, "has_own_limit": user in with_own_limit}
        | spend_json([spend[user]] if user in spend else [])
        | _pot_json(shown_pots[user])
        for user in shown
    ]
    return {"users": rows, "total": len(users)}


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


async def _daily_pots(store: Store, users: list[str], limits: list[Limit]) -> dict[str, Balance]:
    """Today's pot of each of these users, in the budget that every user has."""
    default = next(each for each in limits if (each.name, each.user) == (USER_BUDGET_NAME, None))
    # Each read goes through all the limits, so reading for one user at a time pays only while there are few of both.
    owners = users if len(users) * len(limits) <= _MOST_LIMITS_READ else [None]
    found = await asyncio.gather(*(store.balances(name=USER_BUDGET_NAME, user=owner, limit=None) for owner in owners))
    pots = {pot.parts.owner: pot for each in found for pot in each}
    return {user: pots.get(user) or Balance("", default.limit_pico, default.limit_tokens) for user in users}


def _pot_json(pot: Balance) -> Json:
    limit = amount_json((pot.limit_pico, pot.limit_tokens))
    return {"limit": limit, "left": amount_json(left_in(pot)), "used": pot.used}
