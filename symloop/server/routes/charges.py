"""The admin's view of holds and uncertain charges, and reconciling those."""

from __future__ import annotations

from datetime import UTC, date, datetime

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict

from symloop.server.dollars import usd_text
from symloop.server.problems import parse_body
from symloop.server.routes.access import ADMIN_ONLY, TheService
from symloop.server.routes.budgets import Amounts
from symloop.server.routes.shapes import Json, Offset, PageSize, amount_json, hold_json

router = APIRouter(prefix="/api", dependencies=ADMIN_ONLY)


class Invoice(BaseModel):
    """All that the provider billed for some UTC days, for one model or for every model."""

    model_config = ConfigDict(strict=True, extra="forbid")

    usd: str | int | float
    since: date | None = None
    until: date | None = None
    model: str | None = None


@router.get("/holds")
async def holds(service: TheService, uncertain: bool = False, after: str = "", limit: PageSize = 100) -> Json:
    """A page of the open holds, or of the uncertain charges, in the order of their ids."""
    found = await service.store.holds(uncertain=uncertain, after=after, limit=limit + 1)
    return {"holds": list(map(hold_json, found[:limit])), "has_more": len(found) > limit}


@router.post("/holds/{hold_id}/reconcile")
async def reconcile(hold_id: str, request: Request, service: TheService) -> Json:
    """Replace an uncertain charge with what the provider billed."""
    body = parse_body(Amounts, await request.body())
    return amount_json(await service.store.reconcile(hold_id, usd=body.usd, tokens=body.tokens))


@router.get("/uncertain")
async def uncertain_charges(service: TheService, offset: Offset = 0, limit: PageSize = 100) -> Json:
    """A page of the uncertain charges, the latest first, with their number, sum, models and first day."""
    found = sorted(await service.store.holds(uncertain=True, limit=None), key=lambda hold: -hold.reserved_at)
    return {
        "holds": list(map(hold_json, found[offset : offset + limit])),
        "total": len(found),
        "total_usd": usd_text(sum(hold.pico or 0 for hold in found)),
        "models": sorted({hold.model for hold in found}),
        "since": datetime.fromtimestamp(found[-1].reserved_at, UTC).date() if found else None,
    }


@router.post("/uncertain/reconcile")
async def reconcile_invoice(request: Request, service: TheService) -> Json:
    """Settle uncertain charges together, so that the ledger agrees with an invoice."""
    done = await service.store.reconcile_all(**parse_body(Invoice, await request.body()).model_dump())
    return {
        "charges": done.charges,
        "charged_usd": usd_text(done.charged_pico),
        "billed_usd": usd_text(done.billed_pico),
    }
