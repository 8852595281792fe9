"""`symloop serve` and `symloop token`."""

from __future__ import annotations

import asyncio
from importlib.util import find_spec
from typing import Annotated

import typer

from symloop.agent import Agent
from symloop.cli.common import StoreOption, default_store, load_agent, place_of
from symloop.cli.terminal import note, say
from symloop.errors import ConfigError
from symloop.store import Store


def serve(
    agents: Annotated[
        list[str] | None, typer.Argument(metavar="AGENT...", help="Each as module:Name or path/to/file.py:Name.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 is any free one.")] = 8000,
    store: StoreOption = None,
    demo: Annotated[bool, typer.Option("--demo", help="Serve an agent on a simulated model. It needs no key.")] = False,
    jwks_url: Annotated[
        str | None, typer.Option(metavar="URL", envvar="SYMLOOP_JWKS_URL", help="Your identity provider's keys.")
    ] = None,
    issuer: Annotated[str, typer.Option(metavar="ISS", envvar="SYMLOOP_ISSUER", help="Its tokens' issuer.")] = "",
    audience: Annotated[str, typer.Option(metavar="AUD", envvar="SYMLOOP_AUDIENCE", help="Their audience.")] = "",
    tenant_claim: Annotated[
        str, typer.Option(metavar="NAME", envvar="SYMLOOP_TENANT_CLAIM", help="Their claim that names the tenant.")
    ] = "tenant",
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let pages from there, as https://HOST, call from a browser. Repeatable."),
    ] = None,
    drain_s: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long requests may go on after SIGTERM.")
    ] = 25,
) -> None:
    """Serve agents over HTTP, to Anthropic and OpenAI clients."""
    _require_extra()
    from symloop.server import Credentials, IdentityProvider, create_app, process
    from symloop.server.demo import DEMO_USER, demo_agent, seed_conversations

    if demo and agents:
        raise ConfigError("--demo serves its own agent. Leave out either --demo or the agents.")
    if (issuer or audience) and not jwks_url:
        raise ConfigError("--issuer and --audience describe an identity provider's tokens. Give its --jwks-url too.")
    credentials = Credentials(IdentityProvider(jwks_url, issuer, audience, tenant_claim) if jwks_url else None)
    served = [demo_agent()] if demo else [load_agent(target) for target in agents or ()]
    # Simulated spending stays out of the real ledger.
    shared_store = default_store(store or "memory") if demo else _one_store(store, served)
    app = create_app(served, shared_store, credentials, allow_origins=allow_origin or ())

    async def announce(url: str) -> None:
        if demo:
            await seed_conversations(app.state.service)
        say(f"Serving {', '.join(app.state.service.agents.by_name)} at {url}", "bold")
        if demo:
            note("The model and its bill are simulated.")
        note(f"Store: {place_of(shared_store)}")
        note(f"Admin key: in {credentials.admin_key_source}")
        command = f"`symloop token {DEMO_USER if demo else 'USER'}`"
        note(f"Tokens: from {issuer or command}")

    with process.listen(host, port) as listener:
        asyncio.run(process.serve(app, listener, drain_s, announce))


def token(
    user: Annotated[str, typer.Argument(metavar="USER", help="Whose sessions, settings and budget it opens.")],
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The user's organisation.")] = None,
    days: Annotated[int, typer.Option(metavar="N", min=1, max=3650, help="How long it lasts.")] = 30,
) -> None:
    """Print a user's token for `symloop serve`."""
    _require_extra()
    from symloop.server.credentials import issue_token

    say(issue_token(user, tenant=tenant, days=days))


def _one_store(option: str | None, agents: list[Agent]) -> Store:
    stores = {default_store(option, agent) for agent in agents if agent.store} or {default_store(option)}
    if len(stores) > 1:
        raise ConfigError("These agents name different stores, and a server has one. Choose it with --store.")
    return stores.pop()


def _require_extra() -> None:
    if not all(map(find_spec, ("fastapi", "jwt", "prometheus_client", "uvicorn"))):
        raise ConfigError("The server needs FastAPI and a few other packages. Run `pip install 'symloop[server]'`.")
