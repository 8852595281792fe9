"""For whoever runs the server: metrics, activity, health checks, and the page's files."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_LATEST

from symloop.server.activity import Span
from symloop.server.problems import Problem
from symloop.server.routes.access import ADMIN_ONLY, TheService, as_scraper

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE = {
    file.name: (file.read_bytes(), _MEDIA_TYPES[suffix])
    for file in (files("symloop.server") / "page").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _MEDIA_TYPES
}

router = APIRouter()


@router.get("/metrics", dependencies=[Depends(as_scraper)])
async def metrics(service: TheService) -> Response:
    """This replica's counters, for Prometheus."""
    return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/activity", dependencies=ADMIN_ONLY)
async def activity(service: TheService, by: Span = "hour") -> dict[str, Any]:
    """Cost, savings and misses over time."""
    return {"by": by, "buckets": await service.activity.series(by)}


@router.get("/api/about")
async def about(service: TheService) -> dict[str, bool]:
    """What the page must know before anyone signs in."""
    return {"simulated": service.is_simulated}


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answer as long as the process runs."""
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(service: TheService) -> dict[str, str]:
    """Answer only if the store does."""
    await service.store.ping()
    return {"status": "ok"}


@router.get("/")
async def page() -> Response:
    """The web page."""
    return await page_file("index.html")


@router.get("/page/{name}")
async def page_file(name: str) -> Response:
    """A script, style sheet or icon of the page."""
    if name not in _PAGE:
        raise Problem(404, "There is no such file.")
    content, media_type = _PAGE[name]
    return Response(content, media_type=media_type)
