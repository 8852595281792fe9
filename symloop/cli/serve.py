"""`symloop serve` and `symloop token`."""

from __future__ import annotations

import asyncio
from importlib.util import find_spec
from typing import Annotated

import typer

from symloop.agent import Agent
from symloop.cli.common import StoreOption, default_store, existing_store, load_agent, place_of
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
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Also serve /anthropic and /openai, with this server's provider keys.")
    ] = False,
    allowance: Annotated[
        str | None, typer.Option(metavar="USD", help="The most that the provider's tools may add to one gateway call.")
    ] = None,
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
    storage_quota_mib: Annotated[
        int, typer.Option(metavar="MIB", min=1, help="How much each user may keep in stored sessions.")
    ] = 256,
    retention_days: Annotated[
        int | None, typer.Option(metavar="DAYS", min=1, help="Delete each session this long after its last use.")
    ] = None,
    drain_s: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long requests may go on after SIGTERM.")
    ] = 25,
) -> None:
    """Serve agents over HTTP, to Anthropic and OpenAI clients."""
    _require_extra()
    from symloop.server import Credentials, Gateway, IdentityProvider, create_app, process
    from symloop.server.demo import DEMO_USER, demo_agent, seed_once

    if demo and agents:
        raise ConfigError("--demo serves its own agent. Leave out either --demo or the agents.")
    if demo and gateway:
        raise ConfigError(
            "--demo says that every dollar is simulated, and a gateway's are real. Leave out one of them."
        )
    if allowance is not None and not gateway:
        raise ConfigError("--allowance is for the gateway's calls. Add --gateway, or set `allowance` on the agent.")
    if (issuer or audience) and not jwks_url:
        raise ConfigError("--issuer and --audience describe an identity provider's tokens. Give its --jwks-url too.")
    credentials = Credentials(IdentityProvider(jwks_url, issuer, audience, tenant_claim) if jwks_url else None)
    served = [demo_agent()] if demo else [load_agent(target) for target in agents or ()]
    shared_store = default_store(store or _demo_store()) if demo else _one_store(store, served)
    the_gateway = Gateway.from_environment(allowance_usd=allowance) if gateway else None
    app = create_app(
        served,
        shared_store,
        credentials,
        gateway=the_gateway,
        allow_origins=allow_origin or (),
        storage_quota_mib=storage_quota_mib,
        retention_days=retention_days,
    )
    app.state.service.is_simulated = demo

    async def announce(url: str) -> None:
        if demo:
            await seed_once(app.state.service)
        say(f"Serving {', '.join(app.state.service.agents.by_name) or 'the gateway'} at {url}", "bold")
        for line in the_gateway.describe(url) if the_gateway else ():
            note(line)
        if demo:
            note("The model is simulated, and so is every dollar.")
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
    revoke: Annotated[bool, typer.Option("--revoke", help="End every token that the user has now.")] = False,
    store: StoreOption = None,
) -> None:
    """Print a user's token for `symloop serve`, or revoke their tokens in the server's store."""
    _require_extra()
    from symloop.server.credentials import User, issue_token
    from symloop.server.revocations import Revocations
    from symloop.server.service import USER_BUDGET_NAME

    async def revoke_tokens(user_id: str) -> None:
        servers_store = await existing_store(store)
        if not await servers_store.limits(USER_BUDGET_NAME):  # Every server stores this limit when it starts.
            raise ConfigError(f"No server has used {place_of(servers_store)}. Name the server's store with --store.")
        await Revocations(servers_store).revoke(user_id)
        say(f"Revoked the tokens of {user_id}, for the servers that use {place_of(servers_store)}.")

    if revoke:
        asyncio.run(revoke_tokens(User.of(user, tenant).id))
    else:
        say(issue_token(user, tenant=tenant, days=days))


def _demo_store() -> str:
    """A file of its own, so that simulated spending stays out of the real ledger."""
    import platformdirs

    return f"sqlite:///{platformdirs.user_data_path('symloop') / 'demo.db'}"


def _one_store(option: str | None, agents: list[Agent]) -> Store:
    stores = {default_store(option, agent) for agent in agents if agent.store} or {default_store(option)}
    if len(stores) > 1:
        raise ConfigError("These agents name different stores, and a server has one. Choose it with --store.")
    return stores.pop()


def _require_extra() -> None:
    if not all(map(find_spec, ("fastapi", "jwt", "prometheus_client", "uvicorn"))):
        raise ConfigError("The server needs FastAPI and a few other packages. Run `pip install 'symloop[server]'`.")
