"""The gateway's routes, and the meter behind them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import httpx2
from fastapi import APIRouter, Request
from starlette.types import Receive, Scope, Send

from symloop import events
from symloop.budget import Budget
from symloop.budget.bound import Allowance
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.errors import ConfigError, StoreError
from symloop.logs import log
from symloop.meter import Meter
from symloop.meter.billing import CallScope
from symloop.meter.body import Body
from symloop.meter.engine import unreadable_body
from symloop.meter.exchange import Exchange, start
from symloop.meter.reading import check_ids
from symloop.meter.refusals import Refusal
from symloop.meter.relay import Delivery, Part, Relay
from symloop.meter.upstream import AsyncUpstream, Upstream
from symloop.money import Dollars
from symloop.server import limits
from symloop.server.gateway.connections import Connections
from symloop.server.gateway.response import RelayedResponse
from symloop.server.gateway.upstreams import (
    PROVIDERS,
    ProviderAccess,
    access_from_environment,
    find_endpoint,
    outgoing_request,
)
from symloop.server.problems import Problem
from symloop.server.routes.access import as_user, user_body
from symloop.server.service import Service

METER_NAME = "gateway"
ALLOWANCE_TOKENS = 1_000_000
"""What `allowance_usd` counts as in a budget of tokens."""

SAVE_TRACES_EVERY_S = 1.0

_LAST_SAVES_S = 2.0
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]

_user_body = asynccontextmanager(user_body)


@dataclass(frozen=True)
class _Endpoint:
    """A route as plain ASGI. FastAPI's dependencies would be a good part of what the gateway adds to a request."""

    serve: Callable[[str, Request, Send], Awaitable[None]]
    provider: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(self.provider, Request(scope, receive), send)


class Gateway:
    """Serves /anthropic and /openai with the keys in `providers`. Give it to `create_app`.

    `allowance` is the most that tools run by the provider may add to one call. Without it they are refused.
    `http_client` replaces the one that it would make, as for a simulator.
    """

    _meter: Meter
    _service: Service
    _budgets: Sequence[Budget]

    def __init__(
        self,
        providers: Mapping[str, ProviderAccess],
        *,
        allowance: Allowance | None = None,
        http_client: httpx2.AsyncClient | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        if not providers:
            raise ConfigError("The gateway needs a provider's key. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or both.")
        if unknown := providers.keys() - PROVIDERS.keys():
            raise ConfigError(f"The gateway has no provider {min(unknown)!r}. Use {' or '.join(PROVIDERS)}.")
        self.clock = clock
        self._providers, self._allowance = dict(providers), allowance
        self._upstream: Upstream = AsyncUpstream(http_client) if http_client else Connections()
        self._calls: set[asyncio.Task[None]] = set()
        self._answered_models: set[str] = set()

    @classmethod
    def from_environment(cls, allowance_usd: Dollars | None = None) -> Gateway:
        """A gateway with the keys and base URLs in the SDKs' own variables."""
        allowance = None if allowance_usd is None else Allowance(usd=allowance_usd, tokens=ALLOWANCE_TOKENS)
        return cls(access_from_environment(), allowance=allowance)

    def describe(self, url: str) -> list[str]:
        """Lines that tell the operator which base URLs to give out."""
        paths = {"anthropic": "/anthropic", "openai": "/openai/v1"}
        return [f"Gateway: {url}{paths[name]} to {access.base_url}" for name, access in self._providers.items()]

    def router(self, service: Service, budgets: Sequence[Budget]) -> APIRouter:
        """The routes. Every call is charged to `budgets`, in the service's store."""
        self._meter = Meter(
            store=service.store,
            name=METER_NAME,
            allowance=self._allowance,
            subscribers=[lambda event: service.metrics.observe(self._for_metrics(event))],
            clock=self.clock,
        )
        self._service, self._budgets = service, budgets
        router = APIRouter()
        for provider in PROVIDERS:
            router.add_route(f"/{provider}/{{path:path}}", _Endpoint(self._serve, provider), methods=_METHODS)  # type: ignore[arg-type]
        return router

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end, stop the calls and the keep-alives. The caller then waits for the replies that are read on."""
        self._meter.engine.unsaved_traces = {}
        saving = asyncio.create_task(self._keep_saving_traces())
        try:
            yield
        finally:
            self.stop_calls()
            saving.cancel()
            await asyncio.gather(saving, *self._calls, return_exceptions=True)
            with suppress(TimeoutError, StoreError):  # A store that is down must not keep the server from ending.
                async with asyncio.timeout(_LAST_SAVES_S):
                    await self._meter.engine.caching.close()
                    await self._save_traces()

    def stop_calls(self) -> None:
        """Cancel every call in progress."""
        for task in self._calls:
            if not task.cancelling():
                task.cancel()

    async def _serve(self, provider: str, request: Request, send: Send) -> None:
        user = await as_user(request)
        scope = CallScope(
            user=user.id, tags=user.tags, budgets=self._budgets, cache_namespace=user.tenant, shares_account=True
        )
        async with _user_body(request, user, self._service) as content:
            response = await self._forward(provider, request, content, scope)
            await response.send(request.receive, send)

    async def _forward(self, provider: str, request: Request, content: bytes, scope: CallScope) -> RelayedResponse:
        endpoint = find_endpoint(provider, request.method, request.path_params["path"])
        if provider not in self._providers:
            variable = f"{PROVIDERS[provider].environment_prefix}API_KEY"
            raise Problem(404, f"This gateway has no key for {provider}. Its admin can set {variable}.")
        limits.check_json_values(content)
        try:
            body = Body(endpoint.api, content)
        except (ValueError, RecursionError) as error:
            raise Problem(400, str(unreadable_body(error))) from None
        limits.check_count(len(body.messages), limits.MAX_MESSAGES, "messages")
        body.drop_repeated_fields()
        http = outgoing_request(
            request, body.raw, endpoint=endpoint, access=self._providers[provider], token=_token_of(request)
        )
        parts: asyncio.Queue[Part] = asyncio.Queue()
        delivery = Delivery(parts.put_nowait)
        send = self._count_tokens if endpoint.is_free else self._call_model
        return RelayedResponse(parts, await send(http, body, scope, delivery))

    async def _call_model(
        self, http: httpx2.Request, body: Body, scope: CallScope, delivery: Delivery
    ) -> Callable[[], object]:
        """Start a paid call. Returns what to call when the user leaves."""
        engine, upstream = self._meter.engine, self._upstream
        task = start(
            Exchange(
                engine=engine, http=http, body=body, scope=scope, caller=None, upstream=upstream, delivery=delivery
            )
        )
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return lambda: delivery.is_over or task.cancel()

    async def _count_tokens(
        self, http: httpx2.Request, body: Body, scope: CallScope, delivery: Delivery
    ) -> Callable[[], object]:
        """Start a free call. Even a count would tell something of another user's file or history."""
        try:
            await check_ids(self._meter.engine, http, body, scope)
        except Refusal as refusal:
            raise Problem(refusal.status, str(refusal)) from None
        delivery.close()  # There is no settlement to wait for.
        return self._upstream.start(http, Relay(delivery=delivery))

    async def _keep_saving_traces(self) -> None:
        while True:
            await asyncio.sleep(SAVE_TRACES_EVERY_S)
            try:
                await self._save_traces()
            except StoreError as error:
                log("warning", "traces_not_saved", error=type(error).__name__)

    async def _save_traces(self) -> None:
        engine = self._meter.engine
        if traces := engine.unsaved_traces:
            engine.unsaved_traces = {}
            await self._service.store.put_documents(traces)

    def _for_metrics(self, event: events.Event) -> events.Event:
        """Users choose the model's name, so it becomes a label only once a provider has answered to it."""
        if isinstance(event, events.CallFinished):
            self._answered_models.add(event.model)
        elif isinstance(event, events.CallFailed) and event.model not in self._answered_models:
            return replace(event, model="other")
        return event


def _token_of(request: Request) -> str:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return (scheme.lower() == "bearer" and bearer.strip()) or request.headers["x-api-key"]
