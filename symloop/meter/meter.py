"""`Meter`: symloop's caching and its cap, for an application that has its own agent loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import httpx2

from symloop.budget import Budget, check_tags
from symloop.budget.bound import Allowance
from symloop.cache import CachePolicy, Miss, Notice
from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.config import budgets_in
from symloop.config.settings import CacheChoice
from symloop.errors import ConfigError
from symloop.meter.billing import NO_SCOPE, Billing, CallScope, check_budgets
from symloop.meter.caching import Caching
from symloop.meter.engine import Engine
from symloop.meter.transports import AsyncMeteredClient, AsyncTransport, MeteredClient, SyncTransport
from symloop.meter.upstream import AsyncUpstream, SyncUpstream
from symloop.money import to_usd
from symloop.reporting import Subscriber
from symloop.runtime import carry_into_threads
from symloop.store import Store, open_store
from symloop.usage import Usage

Client = TypeVar("Client")

MAX_NAME_CHARS = 200

# The SDKs' own defaults. Those of httpx2 would end a reply after five seconds.
_HTTP_DEFAULTS: dict[str, Any] = {
    "timeout": httpx2.Timeout(600, connect=5),
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
}
_SCOPES: ContextVar[Mapping[Meter, CallScope] | None] = ContextVar("symloop_meter_scopes", default=None)


class Meter:
    """Places cache markers on an SDK client's requests, and keeps what they cost within a budget.

        meter = Meter(budget=Budget(usd=20))
        client = meter.wrap(anthropic.Anthropic())

    A call that does not fit the budget gets a 402, which the SDKs do not retry. `cache` is as on an agent. The client's
    own markers stay, unless it names a strategy. With a `store`, the ledger, the budgets and text-free traces are kept
    there under `name`. `allowance` is the most that tools run by the provider may add to one call. `subscribers` are
    given each call's events. Any thread and any event loop may use one meter.
    """

    def __init__(
        self,
        budget: Budget | Sequence[Budget] | None = None,
        store: str | Store | None = None,
        cache: CacheChoice = None,
        name: str | None = None,
        *,
        allowance: Allowance | None = None,
        subscribers: Sequence[Subscriber] = (),
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.name = "meter" if name is None else _checked_name("name", name)
        if not isinstance(allowance, Allowance | None):
            raise ConfigError(
                f'allowance={allowance!r} is not an Allowance. Write Allowance(usd="0.25", tokens=100_000).'
            )
        budgets, opened = budgets_in(budget), None if store is None else open_store(store)
        check_budgets(budgets, opened)
        for each in budgets if opened else ():
            each.belong_to(self.name)
        self.engine = Engine(
            billing=Billing(name=self.name, budgets=budgets, store=opened, clock=clock, subscribers=list(subscribers)),
            caching=Caching(CachePolicy.of(cache), store=opened, name=self.name, clock=clock),
            allowance=allowance,
        )
        self._totals = self.engine.billing.totals
        self._http_clients: WeakSet[object] = WeakSet()

    def wrap(self, client: Client) -> Client:
        """A metered copy of an `anthropic` or `openai` client, sync or async. The original stays unmetered."""
        classes = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(client).__mro__}
        sdk: Any = client
        if not classes & {"anthropic.BaseClient", "openai.BaseClient"}:
            raise ConfigError(
                f"A {type(client).__name__} is not a client of the anthropic or openai SDK. "
                "Give your framework meter.http_client() or meter.async_http_client() instead."
            )
        if any(cloud in name for name in classes for cloud in ("Bedrock", "Vertex", "AWS")):
            raise ConfigError(
                f"A meter cannot wrap {type(client).__name__}, which signs or rewrites its requests for its cloud. "
                "A symloop Agent can use that client."
            )
        inner = sdk._client  # Neither SDK has a public name for it, and it has the proxies and the certificates.
        metered = self.async_http_client(inner) if hasattr(inner, "aclose") else self.http_client(inner)
        copy: Client = sdk.with_options(http_client=metered)
        return copy

    def http_client(self, through: httpx2.Client | None = None) -> httpx2.Client:
        """A metered client, for a framework that takes one. Its requests leave `through` yours, if you give one."""
        if through and through in self._http_clients:
            return through
        inner = through or httpx2.Client(follow_redirects=True, **_HTTP_DEFAULTS)
        transport = SyncTransport(self.engine, self._current_scope, SyncUpstream(inner))
        self._http_clients.add(client := MeteredClient(transport=transport, **_settings_of(inner)))
        return client

    def async_http_client(self, through: httpx2.AsyncClient | None = None) -> httpx2.AsyncClient:
        """Like `http_client`, for async code. Without `through`, it works on any number of event loops."""
        if through and through in self._http_clients:
            return through
        upstream = AsyncUpstream(through or partial(httpx2.AsyncClient, **_HTTP_DEFAULTS))
        settings = (
            _settings_of(through) if through else {"timeout": _HTTP_DEFAULTS["timeout"], "follow_redirects": True}
        )
        client = AsyncMeteredClient(transport=AsyncTransport(self.engine, self._current_scope, upstream), **settings)
        self._http_clients.add(client)
        return client

    @contextmanager
    def scope(
        self,
        *,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
        budget: Budget | Sequence[Budget] | None = None,
    ) -> Iterator[None]:
        """Give the calls inside the block a user, tags and further budgets.

        It reaches the tasks and threads that the block starts. An inner scope adds to the outer one.
        """
        outer, budgets = self._current_scope(), budgets_in(budget)
        check_budgets(budgets, self.engine.billing.store)
        scope = CallScope(
            user=outer.user if user is None else _checked_name("user", user),
            tags=check_tags({**outer.tags, **check_tags(tags)}),
            budgets=[*outer.budgets, *budgets],
            outermost=None if outer is NO_SCOPE else outer.outermost or outer,
        )
        carry_into_threads(_SCOPES)
        before = _SCOPES.get()
        _SCOPES.set({**(before or {}), self: scope})
        try:
            yield
        finally:
            _SCOPES.set(before)  # Not `reset`: a generator that streams a reply may end in another context.

    def stop_keep_alives(self) -> None:
        """Say that the conversations so far are over, so that nothing more is spent on their cache entries."""
        self.engine.caching.forget_waiting()

    @property
    def cost(self) -> Decimal:
        """The dollars that this meter's calls have been charged, keep-alives included and uncertain charges not."""
        return to_usd(self._totals.payer.spent.pico or 0)

    @property
    def uncertain_cost(self) -> Decimal:
        """What was charged at its worst case, for calls that did not report what they used."""
        return to_usd(self._totals.payer.uncertain.pico or 0)

    @property
    def usage(self) -> Usage:
        """The tokens of all of its calls."""
        return self._totals.payer.usage

    @property
    def misses(self) -> list[Miss]:
        """The latest hundred calls that read less from the cache than they should have, each with its cause."""
        return list(self._totals.misses)

    @property
    def notices(self) -> list[Notice]:
        """Where the meter did less than it was asked, or lowered an output limit: the latest of each kind."""
        return list(self._totals.notices.values())

    def _current_scope(self) -> CallScope:
        return (_SCOPES.get() or {}).get(self, NO_SCOPE)


def _settings_of(client: httpx2.Client | httpx2.AsyncClient) -> dict[str, Any]:
    """What a client adds to a request while it builds it. The rest applies when it sends the request for us."""
    return {
        "base_url": str(client.base_url),
        "headers": client.headers.raw,
        "params": str(client.params),
        "cookies": client.cookies.jar,
        "timeout": httpx2.Timeout(**client.timeout.as_dict()),
        "follow_redirects": client.follow_redirects,
    }


def _checked_name(argument: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip() and len(value) <= MAX_NAME_CHARS and value.isprintable()):
        raise ConfigError(f"{argument}={value!r:.60} must be printable text of 1 to {MAX_NAME_CHARS} characters.")
    return value
