"""Where a request goes: the model, the account, and what the request's options mean there."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import httpx2
from cachetools import LRUCache

from symloop.errors import ConfigError
from symloop.meter.apis import CHAT, MESSAGES
from symloop.meter.body import Body, decode, encode
from symloop.meter.refusals import unbounded
from symloop.models import Model
from symloop.providers import Account, OpenRouter, RequestHead, Wire
from symloop.providers.sdk import SdkProvider

MAX_REMEMBERED = 256
# A wire keeps its options, and an output schema can be large.
MAX_REMEMBERED_OPTIONS_BYTES = 2**15

_CREDENTIALS = (b"authorization", b"x-api-key", b"api-key", b"openai-project", b"anthropic-workspace-id")


@dataclass(frozen=True, slots=True)
class Target:
    """The provider reads replies, and its wire knows the options. Neither sends or encodes anything here."""

    provider: SdkProvider
    account: Account
    wire: Wire

    @property
    def model(self) -> Model:
        """The model, with the rules and prices that apply at this endpoint."""
        return self.wire.model

    def marker(self, ttl: str) -> dict[str, Any]:
        """A cache marker, as the field that a part gets."""
        marker: dict[str, Any] = decode(b"{%b}" % self.wire.marker(ttl).removeprefix(b","))
        return marker


class Targets:
    """The latest targets. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._providers: LRUCache[Hashable, SdkProvider] = LRUCache(MAX_REMEMBERED)
        self._accounts: LRUCache[Hashable, Account] = LRUCache(MAX_REMEMBERED)
        self._targets: LRUCache[Hashable, Target] = LRUCache(MAX_REMEMBERED)

    def of(self, request: httpx2.Request, body: Body, *, has_budget: bool) -> Target:
        """The request's target. Under a budget, raises `Refusal` or `ConfigError` if an option has no bound."""
        if has_budget:
            _check_is_bounded(body)
        url = request.url
        credentials = [value for name, value in request.headers.raw if name.lower() in _CREDENTIALS]
        settings = {name: body.options[name] for name in body.api.setting_fields if name in body.options}
        if body.api is not MESSAGES:
            settings.setdefault("service_tier", "auto")  # The project's own setting applies, and may be the dearest.
        encoded = encode(settings)
        key = (
            url.scheme,
            url.netloc,
            url.path,
            body.model_id,
            has_budget,
            sha256(encode([credentials, encoded])).digest(),
        )
        with self._lock:
            target = self._targets.get(key)
            # `register_model` may have been called since.
            if target is None or target.provider.model is not target.provider.find_model(body.model_id, None):
                base_url = f"{url.scheme}://{url.netloc.decode()}{url.path.rstrip('/').removesuffix(body.api.path)}"
                provider = self._provider(body, base_url, is_openrouter=url.host == "openrouter.ai")
                account = self._accounts.setdefault((url.netloc, sha256(encode(credentials)).digest()), Account())
                target = Target(provider, account, _wire(provider, body, settings, has_budget=has_budget))
                if len(encoded) <= MAX_REMEMBERED_OPTIONS_BYTES:
                    self._targets[key] = target
            return target

    def _provider(self, body: Body, base_url: str, *, is_openrouter: bool) -> SdkProvider:
        key = body.api, base_url, body.model_id
        provider = self._providers.get(key)
        if provider is None or provider.model is not provider.find_model(body.model_id, None):
            kind = OpenRouter if is_openrouter and body.api is CHAT else body.api.provider
            provider = self._providers[key] = kind(body.model_id, base_url=base_url)
        return provider


def _wire(provider: SdkProvider, body: Body, settings: dict[str, Any], *, has_budget: bool) -> Wire:
    prices = provider.model.prices
    has_tiers = prices and any(name.startswith("service_tier:") for name in prices.surcharges)
    if settings.get("service_tier") == "auto" and not has_tiers:
        del settings["service_tier"]
    try:
        return provider.wire(RequestHead((), (), settings))
    except ConfigError:
        if has_budget:
            raise
        return body.api.provider(body.model_id, base_url=provider.url).wire(RequestHead((), (), {}))


def _check_is_bounded(body: Body) -> None:
    names = [name for name in body.api.unbounded_fields if body.options.get(name)]
    if b'"compact' in encode(body.options.get("context_management")):
        names.append("compaction in context_management")
    if names:
        raise unbounded(f"a request with {', '.join(names)}", "Leave that out, or use a client that is not metered.")
