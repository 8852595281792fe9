"""A provider behind an official SDK: it sends a request, and reads the reply, whole or streamed."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary

from symloop.errors import ProviderError
from symloop.messages import Reply, json_bytes
from symloop.models import Model, Prices, find_model, ttl_seconds
from symloop.models.catalog import checked_prices
from symloop.providers.base import Account, Progress, WireRequest
from symloop.providers.calls import parse_json
from symloop.providers.sdk_client import OnSdkClient
from symloop.providers.think_tags import ThinkTagFilter, with_thinking_apart
from symloop.providers.wire import Lessons, RequestHead, Wire
from symloop.usage import Usage

_LONG_TTLS = ("1h", "12h")
_lessons: WeakKeyDictionary[Account, dict[str, Lessons]] = WeakKeyDictionary()


class Assembler(Protocol):
    """Rebuilds from a stream's events the response that the provider would have sent whole."""

    def feed(self, event: Any) -> None:
        """Take the stream's next event, as parsed JSON."""

    def response(self) -> Any:
        """None unless the stream's final event arrived."""


class SdkProvider(OnSdkClient):
    """A provider that is reached through an official SDK.

    `client` is one of the SDK's async clients. Without it, we make one from `base_url` and `api_key`, or else from
    the environment. `prices` replace the published ones, and `options` add to the agent's.
    """

    platform: ClassVar[str]
    path: ClassVar[str]
    count_path: ClassVar[str | None] = None
    counted_fields: ClassVar[Collection[str]] = ()
    """The fields of a request that the endpoint at `count_path` takes."""

    def __init__(
        self,
        model: str,
        client: Any = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        prices: Prices | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(client, base_url=base_url, api_key=api_key)
        self.model = self.find_model(model, checked_prices(prices))
        self.options = dict(options or {})
        self.lessons = _lessons.setdefault(self.account, {}).setdefault(self.model.name, Lessons())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model.name!r})"

    @abstractmethod
    def make_wire(self, head: RequestHead) -> Wire:
        """The protocol's encoder. The head's options already include this provider's."""

    @abstractmethod
    def assembler(self, progress: Progress) -> Assembler:
        """A reader for one streamed reply."""

    @abstractmethod
    def parse_reply(self, response: Any, request: WireRequest) -> Reply:
        """The protocol's own part of `read_reply`."""

    def find_model(self, model_id: str, prices: Prices | None) -> Model:
        """The model with the rules and prices that apply at this endpoint."""
        return find_model(f"{self.platform}:{model_id}", self.url, prices)

    def wire(self, head: RequestHead) -> Wire:
        wire = self.make_wire(replace(head, options={**head.options, **self.options}))
        wire.lessons = self.lessons
        return wire

    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        with self.calling(request.body):
            answer = await self.post(self.path, request, getattr(progress, "answered", None))
            response = await self._assemble(answer, progress) if request.streamed else _parsed(answer.content)
            return self.read_reply(response, request)

    def read_reply(self, response: Any, request: WireRequest) -> Reply:
        """The reply in a whole response, given as parsed JSON, with its usage as it is to be charged."""
        reply = self.parse_reply(response, request)
        if "think_tags" in self.model.rules.quirks:
            reply = with_thinking_apart(reply)
        usage = reply.usage and self._never_short(reply.usage, request)
        return reply if usage is reply.usage else replace(reply, usage=usage)

    def _never_short(self, usage: Usage, request: WireRequest) -> Usage:
        """The usage, with what the provider or the price list leaves open read in the dearer way."""
        if (ttl := max(request.ttls, key=ttl_seconds, default=None)) in _LONG_TTLS:
            usage = usage.with_writes_at(ttl)
        if usage.web_searches and self.model.prices and not self.model.prices.web_search:
            usage = replace(usage, unreported_tools=(*usage.unreported_tools, "web_search"))
        return usage

    async def count_tokens(self, request: WireRequest) -> int | None:
        if self.count_path is None:
            return None
        try:
            fields = self.counting_request(json.loads(request.body))
            with self.calling():
                answer = await self.post(
                    self.count_path, WireRequest(json_bytes(fields), request.headers, streamed=False)
                )
            count = _parsed(answer.content)
            return int(count.get("input_tokens") or count["inputTokens"])  # The second is Bedrock's.
        except Exception:
            return None  # Not every server counts, and the looser bound still holds.

    def counting_request(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request that asks `count_path` for the size of this one."""
        return {name: value for name, value in body.items() if name in self.counted_fields}

    async def _assemble(self, events: Any, progress: Progress) -> Any:
        tag_filter = ThinkTagFilter(progress) if "think_tags" in self.model.rules.quirks else None
        assembler = self.assembler(tag_filter or progress)
        async with events:
            # We may have asked for a stream only to learn when the cache is readable. Some servers answer whole anyway.
            if events.response.headers.get("content-type", "").startswith("application/json"):
                return _parsed(await events.response.aread())
            async for event in events:
                assembler.feed(event)
        if tag_filter:
            tag_filter.flush()
        if (response := assembler.response()) is None:
            raise ProviderError("The stream closed before its final event.", kind="stream_closed", retryable=True)
        return response


def _parsed(body: bytes) -> Any:
    return parse_json(body.decode(errors="replace"))
