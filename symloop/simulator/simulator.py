"""The simulator: it takes a request in, looks it up in the cache, bills it and plays the script."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import random
import threading
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from symloop.clock import SYSTEM_CLOCK, Clock
from symloop.errors import ConfigError
from symloop.models import Model, find_model
from symloop.money import to_usd
from symloop.simulator.apis.base import Api, Exchange, require
from symloop.simulator.apis.routes import Routes, model_list
from symloop.simulator.billing import Charge, charge_for, with_second_reading
from symloop.simulator.connecting import Endpoint
from symloop.simulator.output import generate
from symloop.simulator.prefix_cache import PrefixCache, Receipt, Switches
from symloop.simulator.prompt import Prompt
from symloop.simulator.rate_limit import Allowances, RateLimit
from symloop.simulator.script import DEFAULT_REPLY, Fault, Item, Reply, Request, Script, as_reply
from symloop.simulator.tiers import Queued, TierEndpoints, Tiers
from symloop.simulator.wire import MAX_BODY_BYTES, Rejection, Response

_NO_CHARGE = Charge()


@dataclass(slots=True)
class _Accepted:
    """A request that was accepted, and what stands on the bill for it."""

    prompt: Prompt
    cache: PrefixCache
    receipt: Receipt
    charge: Charge = _NO_CHARGE


class Simulator(Endpoint):
    """Model providers in a box. One instance can be used from several threads and event loops at once."""

    def __init__(
        self,
        script: Script | None = None,
        clock: Clock | None = None,
        bytes_per_token: float = 4,
        miss_rate: float = 0.0,
        seed: int = 0,
        latency_s: float = 0.0,
        keep_requests: bool = True,
        *,
        writes_below_hit: bool = False,
        long_marker_reads_short_entry: bool = False,
        reads_inside_tool_runs: bool = False,
        settings_keep_system: bool = False,
        openrouter_hosts: int = 1,
        min_cache_tokens: int | None = None,
        lookback: int | None = None,
        merges_tool_runs: bool | None = None,
        accepts_prewarm: bool | None = None,
        filtered_words: Sequence[str] = (),
        counts_tokens: bool = True,
        tiers: Tiers | None = None,
        rate_limit: RateLimit | None = None,
    ) -> None:
        for name, value, valid, rule in (
            ("bytes_per_token", bytes_per_token, bytes_per_token >= 1, "at least 1"),
            ("miss_rate", miss_rate, 0 <= miss_rate <= 1, "from 0 to 1"),
            ("latency_s", latency_s, latency_s >= 0, "at least 0"),
            ("openrouter_hosts", openrouter_hosts, openrouter_hosts >= 1, "at least 1"),
            ("min_cache_tokens", min_cache_tokens, (min_cache_tokens or 0) >= 0, "at least 0"),
            ("lookback", lookback, lookback is None or lookback >= 1, "at least 1"),
            ("filtered_words", filtered_words, not isinstance(filtered_words, str), "a list of words"),
        ):
            if not valid:
                raise ConfigError(f"{name}={value!r} must be {rule}.")
        self.script = script
        self.clock = clock or SYSTEM_CLOCK
        self.bytes_per_token = bytes_per_token
        self.miss_rate = miss_rate
        self.latency_s = latency_s
        self.keep_requests = keep_requests
        self.requests: list[Request] = []
        """Every request to a model, rejected ones too."""
        self.count_requests: list[Request] = []
        """The requests that only counted tokens."""
        self._switches = Switches(writes_below_hit, long_marker_reads_short_entry, reads_inside_tool_runs)
        self.counts_tokens = counts_tokens
        self.filtered_words = filtered_words
        """A request that holds any of these is rejected, as by a content filter."""
        rules = {"min_tokens": min_cache_tokens, "lookback": lookback, "merges_tool_runs": merges_tool_runs}
        rules["prewarm"] = accepts_prewarm
        self._own_rules: dict[str, Any] = {name: value for name, value in rules.items() if value is not None}
        self._routes = Routes(settings_keep_system, openrouter_hosts)
        self.tiers = TierEndpoints(tiers or Tiers(), self._serve, seed)
        """Has the `batches` and the uploaded `files`, each by its id."""
        self._allowances = Allowances(rate_limit)
        self._random = random.Random(seed)
        self._numbers = itertools.count(1)
        self._caches: dict[tuple[Model, int], PrefixCache] = {}
        self._total = _NO_CHARGE
        self._lock = threading.RLock()

    @property
    def script(self) -> Script | None:
        """The items that are still to be played, or a function of the request."""
        return self._script

    @script.setter
    def script(self, script: Script | None) -> None:
        if isinstance(script, Item):
            script = [script]
        self._script = script if callable(script) else list(script or ())

    @property
    def bill(self) -> Decimal:
        """USD, exact. A request counts from the moment that it is accepted, even if the client then leaves."""
        return to_usd(self._total.pico)

    @property
    def input_bill(self) -> Decimal:
        """The part of the bill that is for prompts, cache reads and writes included."""
        return to_usd(self._total.input_pico)

    @property
    def billed_tokens(self) -> int:
        """Input and output, cached or not."""
        return self._total.tokens

    async def _handle(self, method: str, path: str, headers: Mapping[str, str], raw: bytes) -> Response:
        await self.tiers.queue.run_due(self.clock.now())
        if (method, path) == ("GET", "/simulator/bill"):
            totals = {"bill": f"{self.bill:f}", "input_bill": f"{self.input_bill:f}"}
            return Response.of({**totals, "billed_tokens": self.billed_tokens})
        if method == "GET" and path in ("/v1/models", "/api/v1/models"):
            return Response.of(model_list())
        try:
            if response := self.tiers.answer(method, path, headers, raw, self.clock.now()):
                return response
            if method != "POST" or not self._routes.find(path):
                raise Rejection(f"The simulator does not serve {method} {path}.", 404)
        except Rejection as rejection:
            is_gpt = path.startswith(("/v1/files", "/v1/batches", "/v1/responses"))
            return self._route("/v1/responses" if is_gpt else "/v1/messages")[0].refuse(rejection)
        return await self._serve(path, headers, raw, None)

    def _route(self, path: str) -> tuple[Api, Mapping[str, str]]:
        return self._routes.find(path) or (self._routes.messages, {})

    async def _serve(self, path: str, headers: Mapping[str, str], raw: bytes, queued: Queued | None) -> Response:
        api, route = self._route(path)
        request = Request(api.platform, raw, headers, queued.at if queued else self.clock.now())
        limit_headers: dict[str, str] = {}
        if self.keep_requests:
            (self.count_requests if "count" in route else self.requests).append(request)
        try:
            prompt = self._read(api, route, request)
            if prompt.counting:
                return Response.of(api.size(prompt))
            self.tiers.assign(prompt, queued)
            if not queued:
                self._allowances.take(prompt, limit_headers)
            response = await self._answer(api, prompt, queued)
        except Rejection as rejection:
            request.error, response = str(rejection), api.refuse(rejection)
        request.status = response.status
        response.headers |= limit_headers
        return response

    def _read(self, api: Api, route: Mapping[str, str], request: Request) -> Prompt:
        from pydantic_core import from_json  # Like the providers, and unlike `json`, it refuses a lone surrogate.

        if not (request.headers.get("authorization", "").partition(" ")[2] or request.headers.get("x-api-key")):
            raise Rejection("An API key is required. The simulator accepts any.", 401)
        require(self.counts_tokens or "count" not in route, "The provided model doesn't support counting tokens.")
        if len(request.raw) > MAX_BODY_BYTES:
            raise Rejection("Request exceeds the maximum size", 413)
        try:
            body = from_json(request.raw, allow_inf_nan=False)
            require(isinstance(body, dict), "The request body must be a JSON object.")
            request.body = body
            request.model = api.model_id(request, route)
            model = find_model(f"{api.platform}:{request.model}")
            if self._own_rules:
                model = replace(model, rules=replace(model.rules, **self._own_rules))
            prompt = Prompt(request, model, self.bytes_per_token, counting="count" in route)
            prompt.stream |= "stream" in route
            api.read(prompt)
        except KeyError as missing:
            raise Rejection(f"{missing.args[0]}: Field required") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise Rejection(f"The request body is not valid: {error}") from None
        if any(word.encode() in request.raw for word in self.filtered_words):
            raise Rejection("The prompt was filtered under the content management policy.", code="content_filter")
        request.markers, request.automatic = tuple(prompt.markers), prompt.automatic
        if not prompt.counting and prompt.tokens > (window := model.rules.context_window or prompt.tokens):
            too_long = f"prompt is too long: {prompt.tokens} tokens > {window} maximum"
            raise Rejection(too_long, code="context_length_exceeded")
        return prompt

    async def _answer(self, api: Api, prompt: Prompt, queued: Queued | None) -> Response:
        item = DEFAULT_REPLY if prompt.prewarm else self._next_item(prompt.request)
        _raise_status(item)
        accepted = self._accept(api, prompt, queued.miss_rate if queued else self.miss_rate)
        if inspect.isawaitable(item):
            item = await item
            try:
                _raise_status(item)
            except Rejection:
                self._charge(accepted, _NO_CHARGE)
                raise
        output = generate(self._with_provider_tools(api, as_reply(item), accepted), prompt, api.call_prefix)
        prompt.request.output_tokens = output.tokens
        self._charge(accepted, _NO_CHARGE if api.is_free(output) else charge_for(prompt, accepted.receipt, output))
        try:
            # Even with no latency, requests that were sent together all look at the cache before any has written.
            await (self.clock.sleep(self.latency_s) if self.latency_s and not queued else asyncio.sleep(0))
        finally:
            with self._lock:
                accepted.cache.publish(accepted.receipt)
        exchange = Exchange(f"{next(self._numbers):024d}", prompt, accepted.receipt, output, accepted.charge)
        return api.respond(exchange, item if isinstance(item, Fault) else None)

    def _with_provider_tools(self, api: Api, reply: Reply, accepted: _Accepted) -> Reply:
        prompt, request = accepted.prompt, accepted.prompt.request
        wanted = dict.fromkeys([*reply.finds, *(call.name for call in reply.calls)])
        found = [name for name in wanted if name in prompt.deferred_tokens]
        if found:
            found_tokens = sum(prompt.deferred_tokens[name] for name in found)
            accepted.receipt = with_second_reading(accepted.receipt, found_tokens)
            request.input_tokens, request.read_tokens = accepted.receipt.tokens, accepted.receipt.read
        blocks = list(api.provider_blocks(reply, prompt, found))
        return replace(reply, blocks=[*blocks, *reply.blocks]) if blocks else reply

    def _next_item(self, request: Request) -> Item | Awaitable[Item]:
        if callable(self._script):
            return self._script(request)
        with self._lock:
            return self._script.pop(0) if self._script else DEFAULT_REPLY

    def _accept(self, api: Api, prompt: Prompt, miss_rate: float) -> _Accepted:
        request, prefixes = prompt.request, prompt.prefixes()
        with self._lock:
            key = prompt.model, api.host(prompt)
            cache = self._caches.setdefault(key, PrefixCache(prompt.model.rules, self._switches))
            receipt = cache.begin(
                prefixes,
                prompt.markers,
                request.started_at,
                automatic=prompt.automatic,
                boundaries=prompt.boundaries,
                miss=self._random.random() < miss_rate,
            )
        request.input_tokens, request.read_tokens = prompt.tokens, receipt.read
        request.write_tokens = sum(receipt.written.values())
        accepted = _Accepted(
            prompt, cache, receipt._replace(uncached=prompt.tokens - receipt.read - request.write_tokens)
        )
        self._charge(accepted, charge_for(prompt, accepted.receipt))
        return accepted

    def _charge(self, accepted: _Accepted, charge: Charge) -> None:
        with self._lock:
            self._total = self._total.replacing(accepted.charge, charge)
        accepted.charge, accepted.prompt.request.cost = charge, to_usd(charge.pico)


def _raise_status(item: object) -> None:
    if isinstance(item, Fault) and item.kind == "status":
        message = item.message or f"Simulated error {item.http_status}"
        raise Rejection(message, item.http_status, code=item.error_code, retry_after_s=item.retry_after_s)
