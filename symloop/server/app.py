"""The ASGI application."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import FastAPI

from symloop.agent import Agent
from symloop.errors import ConfigError
from symloop.server.credentials import Credentials
from symloop.server.gateway import Gateway
from symloop.server.middleware import add_middleware
from symloop.server.routes import ROUTERS
from symloop.server.service import BUDGETS, Service
from symloop.server.storage import DEFAULT_QUOTA_MIB, Storage
from symloop.store import Store, open_store


def create_app(
    agents: Sequence[Agent],
    store: str | Store,
    credentials: Credentials | None = None,
    *,
    gateway: Gateway | None = None,
    allow_origins: Sequence[str] = (),
    storage_quota_mib: float = DEFAULT_QUOTA_MIB,
    retention_days: float | None = None,
) -> FastAPI:
    """Serve the agents, each under its name. They all use `store`, whatever their own is.

    With a `gateway`, which serves the providers' own endpoints, there need be no agents.

    Web pages from `allow_origins`, such as "https://chat.example.com", may call the server from a browser. Each user
    may store `storage_quota_mib` of sessions. With `retention_days`, a session is deleted that long after its last use.
    """
    if not (agents or gateway):
        raise ConfigError("There is no agent to serve. Name at least one, as module:Name, or use --gateway or --demo.")
    store = open_store(store)
    storage = Storage(store, quota_mib=storage_quota_mib, retention_days=retention_days)
    service = Service(agents, store=store, credentials=credentials or Credentials(), storage=storage, gateway=gateway)
    app = FastAPI(lifespan=lambda _: service.running(), openapi_url=None)
    app.state.service = service
    if gateway:
        app.include_router(gateway.router(service, BUDGETS))
    for router in ROUTERS:
        app.include_router(router)
    add_middleware(app, allow_origins)
    return app
