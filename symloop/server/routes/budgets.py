"""Budgets. A user sees what is left to them. Only the admin sees the rest, and sets limits."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from symloop.budget import Balance
from symloop.server.problems import Problem, parse_body
from symloop.server.routes.access import ADMIN_ONLY, AsUser, TheService
from symloop.server.routes.shapes import Json, PageSize, balance_json, left_in, limit_json
from symloop.store import Store

_NEARLY_USED = 0.8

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
    """The user's own pots, any shared pot that would stop them sooner, and how much they store."""
    own = await service.store.balances(user=user.id)
    shared = [balance_json(pot) for pot in await service.shared_balances(user) if _is_tighter(pot, own)]
    return {
        "balances": list(map(balance_json, own)),
        "shared": [{field: pot[field] for field in ("name", "period", "resets_at", "left")} for pot in shared],
        "storage": {
            "used_bytes": await service.store.stored_bytes(user.id),
            "quota_bytes": service.storage.quota_bytes,
            "retention_days": service.storage.retention_days,
        },
    }


@router.get("/budgets", dependencies=ADMIN_ONLY)
async def budgets(service: TheService, after: str = "", limit: PageSize = 100) -> Json:
    """Every limit, and a page of the balances."""
    balances = await service.store.balances(after=after, limit=limit + 1)
    return {
        "limits": list(map(limit_json, await service.store.limits())),
        "balances": list(map(balance_json, balances[:limit])),
        "has_more": len(balances) > limit,
    }


@router.get("/limits", dependencies=ADMIN_ONLY)
async def default_limits(service: TheService) -> Json:
    """The limits of the named budgets, without those of single users."""
    return {"limits": [limit_json(limit) for limit in await service.store.limits() if limit.user is None]}


@router.put("/budgets/{name:path}", dependencies=ADMIN_ONLY)
async def set_limit(name: str, request: Request, service: TheService) -> Json:
    """Change the limit of a budget that exists."""
    body = parse_body(NewLimit, await request.body())
    await _check_exists(service.store, name)
    return limit_json(await service.store.set_limit(name, **body.model_dump(exclude_unset=True)))


@router.delete("/budgets/{name:path}", dependencies=ADMIN_ONLY)
async def remove_limit(name: str, user: str, service: TheService) -> Response:
    """Remove a user's own limit, so that the one for everyone applies again."""
    await _check_exists(service.store, name)
    await service.store.remove_limit(name, user=user)
    return Response(status_code=204)


async def _check_exists(store: Store, name: str) -> None:
    """A mistyped name must not look like a changed limit."""
    if not await store.limits(name):
        raise Problem(404, f"There is no budget named {name!r:.100}.")


def _is_tighter(shared: Balance, own: list[Balance]) -> bool:
    """Whether a shared pot has less left than each of the user's own, or is nearly used up in a unit that they lack."""
    for left, *own_left in zip(left_in(shared), *map(left_in, own), strict=True):
        comparable = [each for each in own_left if each is not None]
        if left is not None and (left < min(comparable) if comparable else shared.used > _NEARLY_USED):
            return True
    return False
