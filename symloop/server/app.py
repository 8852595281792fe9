"""The ASGI application."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import FastAPI

from symloop.agent import Agent
from symloop.errors import ConfigError
from symloop.server.credentials import Credentials
from symloop.server.middleware import add_middleware
from symloop.server.routes import ROUTERS
from symloop.server.service import Service
from symloop.store import Store, open_store


def create_app(
    agents: Sequence[Agent],
    store: str | Store,
    credentials: Credentials | None = None,
    *,
    allow_origins: Sequence[str] = (),
) -> FastAPI:
    """Serve the agents, each under its name. They all use `store`, whatever their own is.

    Web pages from `allow_origins`, such as "https://chat.example.com", may call the server from a browser.
    """
    if not agents:
        raise ConfigError("There is no agent to serve. Name at least one, as module:Name, or try --demo.")
    service = Service(agents, open_store(store), credentials or Credentials())
    app = FastAPI(lifespan=lambda _: service.running(), openapi_url=None)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    add_middleware(app, allow_origins)
    return app
