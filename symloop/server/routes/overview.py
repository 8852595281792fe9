"""The admin's report: what was spent and saved, on what, and why calls missed the cache.

Its money comes from the ledger, as the budgets' does, so the two agree, also after a reconciliation.
"""

from __future__ import annotations

from fastapi import APIRouter

from symloop.cache import Cause
from symloop.server.activity import MissTotal
from symloop.server.dollars import usd_text
from symloop.server.routes.access import ADMIN_ONLY, TheService
from symloop.server.routes.shapes import Days, Json, PageSize, balance_json, last_days, spend_json

_CHART_DAYS = 30
TITLE_AND_REMEDY = {
    Cause.TOOLS_CHANGED: ("The tools changed", "Send the same tools in every request of a conversation."),
    Cause.INSTRUCTIONS_CHANGED: (
        "The instructions changed",
        "Keep the system text the same, and put the time and other changing facts in a message.",
    ),
    Cause.SETTING_CHANGED: ("A setting changed", "Keep thinking, effort and the output format the same throughout."),
    Cause.MESSAGE_CHANGED: (
        "An earlier message changed",
        "Have the client add to its history, and not edit or trim it.",
    ),
    Cause.MODEL_CHANGED: ("The model changed", "Each model has its own cache. Check why the first model failed over."),
    Cause.COMPACTED: ("The history was summarised", "This is expected. A higher compact_at_tokens makes it rarer."),
    Cause.CLEARED: ("Old tool results were cleared", "This is expected with trim, which clears only when that pays."),
    Cause.TTL_RAISED: (
        "The cache lifetime was raised",
        "Leave the TTL unset, or choose one before a conversation starts.",
    ),
    Cause.EXPIRED: (
        "The cache entry expired",
        "Have clients send X-Session-Id, so that the entry can be kept alive between turns, or choose a longer TTL.",
    ),
    Cause.BEYOND_LOOKBACK: ("No marker was near the entry", "Use the strategy adaptive or ladder."),
    Cause.UNDER_MINIMUM: ("The prompt was too short to cache", "Nothing is needed: so short a prompt costs little."),
    Cause.PROVIDER: (
        "The provider did not use its entry",
        "Nothing here causes this. If it is common, ask the provider.",
    ),
}

router = APIRouter(prefix="/api", dependencies=ADMIN_ONLY)


@router.get("/overview")
async def overview(service: TheService, days: Days = 1, by: str = "model", limit: PageSize = 8) -> Json:
    """The totals of the last `days`, their `limit` dearest parts by a label or a tag, and the misses by cause."""
    store, chart_days = service.store, last_days(_CHART_DAYS)
    lines = await store.spend(by, since=last_days(days)[0])
    by_day = {line.value: [line] for line in await store.spend("day", since=chart_days[0])}
    return {
        "total": spend_json(lines),
        "days": [{"day": day, **spend_json(by_day.get(day.isoformat(), []))} for day in chart_days],
        "dimensions": ["model", "user", "agent", *await store.tag_names()],
        "breakdown": {
            "by": by,
            "rows": [{"value": line.value, **spend_json([line])} for line in lines[:limit]],
            "others": {"count": len(lines) - limit, **spend_json(lines[limit:])} if len(lines) > limit else None,
        },
        "misses": list(map(_miss_json, await service.activity.misses(days))),
        "shared": list(map(balance_json, await service.shared_balances())),
    }


def _miss_json(total: MissTotal) -> Json:
    title, remedy = TITLE_AND_REMEDY[total.cause]
    return {
        "cause": total.cause,
        "title": title,
        "remedy": remedy,
        "count": total.calls,
        "cost_usd": usd_text(total.pico),
    }
