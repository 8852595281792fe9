"""Sending ready bytes through an official SDK. The two SDKs share a generator, and so share this."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import importlib
import inspect
import json
import logging
import os
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary

from symloop.errors import ConfigError, ProviderError, SymloopError
from symloop.messages import Reply, json_bytes
from symloop.models import Model, Prices, find_model, ttl_seconds
from symloop.models.catalog import checked_prices
from symloop.providers.base import Account, Progress, Provider, WireRequest
from symloop.providers.calls import parse_json
from symloop.providers.connections import UsersClient, http_client, shared_pool, strip_keys
from symloop.providers.failures import error_from_exception, failed_before_sending, not_prepared
from symloop.providers.think_tags import ThinkTagFilter, with_thinking_apart
from symloop.providers.wire import Lessons, RequestHead, Wire
from symloop.usage import Usage

NO_CONVERSE = (
    "Bedrock's Converse API is out of scope. For Claude on Bedrock, "
    "use symloop.providers.Anthropic(ID, anthropic.AsyncAnthropicBedrock())."
)
# The SDKs insist on a key, and a local server ignores it.
_NO_KEY = "none"
_LONG_TTLS = ("1h", "12h")

# At DEBUG the Anthropic SDK logs each request's body. This drops its debug records during our calls only.
_is_posting = ContextVar("symloop_is_posting", default=False)
logging.getLogger("anthropic._base_client").addFilter(
    lambda record: record.levelno > logging.DEBUG or not _is_posting.get()
)


class Assembler(Protocol):
    """Rebuilds from a stream's events the response that the provider would have sent whole."""

    def feed(self, event: Any) -> None:
        """Take the stream's next event, as parsed JSON."""

    def response(self) -> Any:
        """None unless the stream's final event arrived."""


_users_clients: WeakKeyDictionary[object, UsersClient] = WeakKeyDictionary()
_lessons: WeakKeyDictionary[Account, dict[str, Lessons]] = WeakKeyDictionary()


class SdkProvider(Provider):
    """A provider that is reached through an official SDK.

    `client` is one of the SDK's async clients. Without it, we make one from `base_url` and `api_key`, or else from
    the environment. `prices` replace the published ones, and `options` add to the agent's.
    """

    platform: ClassVar[str]
    sdk_name: ClassVar[str]
    client_name: ClassVar[str]
    environment_prefix: ClassVar[str]
    default_url: ClassVar[str]
    path: ClassVar[str]
    count_path: ClassVar[str | None] = None
    counted_fields: ClassVar[Collection[str]] = ()
    """The fields of a request that the endpoint at `count_path` takes."""
    body_editing_clients: ClassVar[Collection[str]] = ()
    """The SDK's clients that move the model into the URL or add fields, and so need the body as a dict."""
    stream_idle_s: ClassVar[float | None] = None
    """How long a stream may be silent, where the SDK allows it less time than a whole reply."""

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
        api_key = api_key.strip() if isinstance(api_key, str) else api_key
        self._check(client, base_url, api_key)
        self._own_client, self._base_url, self._api_key = client, base_url, api_key
        self._edits_body = any(map(self.client_is, self.body_editing_clients))
        self.url = str(client.base_url) if client else base_url or self._variable("BASE_URL") or self.default_url
        if client is None and re.search(r"//[^/]*@|\?", self.url):
            raise ConfigError(
                "The base URL has a user name or a query, which the SDK cannot use. Pass a client of your own, "
                "with default_headers or default_query."
            )
        self.model = self.find_model(model, checked_prices(prices))
        self.options = dict(options or {})
        environment = sorted(
            (name, os.environ[name]) for name in os.environ if name.startswith(self.environment_prefix)
        )
        self._pool = shared_pool(self.environment_prefix, base_url, api_key, *environment)
        self.account = self._pool if client is None else _users_clients.setdefault(client, UsersClient())
        self.lessons = _lessons.setdefault(self.account, {}).setdefault(self.model.name, Lessons())

    def _check(self, client: object, base_url: object, api_key: object) -> None:
        packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
        if packages & {"botocore", "aiobotocore"}:
            raise ConfigError(NO_CONVERSE)
        is_usable = self.sdk_name in packages and inspect.iscoroutinefunction(getattr(client, "post", None))
        if client is not None and not is_usable:
            raise ConfigError(
                f"client is a {type(client).__name__}. Pass one of the {self.sdk_name} SDK's async clients."
            )
        if client is not None and (base_url or api_key):
            raise ConfigError("A client has its own base URL and key. Pass either the client, or base_url and api_key.")
        if base_url is not None and not (isinstance(base_url, str) and re.match(r"https?://[^/]", base_url)):
            raise ConfigError('base_url must start with http:// or https://, as in "http://localhost:8080/v1".')
        # An HTTP library would quote a bad key in its error.
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]*", api_key)):
            raise ConfigError("api_key must be ASCII text, with no spaces or line breaks.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model.name!r})"

    @abstractmethod
    def make_wire(self, head: RequestHead) -> Wire:
        """The protocol's encoder. The head's options already include this provider's."""

    @abstractmethod
    def assembler(self, progress: Progress) -> Assembler:
        """A reader for one streamed reply."""

    @abstractmethod
    def read_reply(self, response: Any, request: WireRequest) -> Reply:
        """The reply in a whole response, given as parsed JSON."""

    def client_is(self, class_name: str) -> bool:
        """Whether the user's client is an instance of this class of the SDK."""
        return self._own_client is not None and isinstance(self._own_client, getattr(self.sdk, class_name))

    def find_model(self, model_id: str, prices: Prices | None) -> Model:
        """The model with the rules and prices that apply at this endpoint."""
        return find_model(f"{self.platform}:{model_id}", self.url, prices)

    def client_settings(self) -> dict[str, Any]:
        """The SDK reads its own variables. The credentials in them are for the address in them, and no other."""
        return (
            self.isolated_settings(self._base_url, self._api_key)
            if self._base_url
            else {"api_key": self._api_key or None}
        )

    def isolated_settings(self, base_url: str, api_key: str | None) -> dict[str, Any]:
        """Settings for a client that sends none of the keys or headers in the SDK's variables."""
        custom = os.environ.get(f"{self.sdk_name.upper()}_CUSTOM_HEADERS", "")
        names = ["OpenAI-Organization", "OpenAI-Project", *re.findall(r"^\s*([^:\n]+?)\s*:", custom, re.MULTILINE)]
        authorization = f"Bearer {api_key or _NO_KEY}"
        headers = {name: authorization if name.lower() == "authorization" else self.sdk.omit for name in names}
        return {"base_url": base_url, "api_key": api_key or _NO_KEY, "default_headers": headers}

    def missing_key(self) -> ProviderError:
        """The error for a provider that needs a key and has none."""
        message = f"No API key was found. Set {self.environment_prefix}API_KEY, or give the provider api_key=."
        return ProviderError(message, kind="authentication_error", status=401, maybe_billed=False)

    def _variable(self, name: str) -> str | None:
        return os.environ.get(self.environment_prefix + name, "").strip() or None

    @functools.cached_property
    def sdk(self) -> Any:
        """The SDK's module. It is slow to import, so it is loaded on first use."""
        return importlib.import_module(self.sdk_name)

    @property
    def client(self) -> Any:
        """The SDK client for the running event loop. It exists once `prepare` has been awaited there."""
        return self._own_client or self._pool.current.client

    @functools.cached_property
    def account_id(self) -> str:
        # A cloud's keys are renewed as it runs, so there the project and the host's region stand for them.
        client = self.client
        owner = getattr(client, "project_id", None) if self._edits_body else getattr(client, "api_key", None)
        return hashlib.sha256(json_bytes([client.base_url.host, str(owner)])).hexdigest()[:8]

    def wire(self, head: RequestHead) -> Wire:
        wire = self.make_wire(replace(head, options={**head.options, **self.options}))
        wire.lessons = self.lessons
        return wire

    async def prepare(self) -> None:
        if isinstance(self.account, UsersClient):
            self.account.check(self._own_client)
        else:
            await self._pool.open(self.make_client)
        strip_keys(self.client)

    def make_client(self) -> Any:
        """A new SDK client, for a provider that was given none."""
        settings = self.client_settings()
        return getattr(self.sdk, self.client_name)(http_client=http_client(self.sdk), **settings)

    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        try:
            response = await (self._stream(request, progress) if request.streamed else self._whole(self.path, request))
            reply = self.read_reply(response, request)
        except SymloopError:
            raise
        except Exception as error:
            raise error_from_exception(error, self.sdk, request.body) from error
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
            count = await self._whole(self.count_path, request._replace(chunks=[json_bytes(fields)]))
            return int(count.get("input_tokens") or count["inputTokens"])  # The second is Bedrock's.
        except Exception:
            return None  # Not every server counts, and the looser bound still holds.

    def counting_request(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request that asks `count_path` for the size of this one."""
        return {name: value for name, value in body.items() if name in self.counted_fields}

    async def _whole(self, path: str, request: WireRequest) -> Any:
        import httpx2

        return parse_json((await self._post(path, request, cast_to=httpx2.Response)).content.decode(errors="replace"))

    async def _stream(self, request: WireRequest, progress: Progress) -> Any:
        tag_filter = ThinkTagFilter(progress) if "think_tags" in self.model.rules.quirks else None
        assembler = self.assembler(tag_filter or progress)
        events = await self._post(
            self.path, request, cast_to=object, stream=True, stream_cls=self.sdk.AsyncStream[object]
        )
        async with events:
            # We may have asked for a stream only to learn when the cache is readable. Some servers answer whole anyway.
            if events.response.headers.get("content-type", "").startswith("application/json"):
                return parse_json((await events.response.aread()).decode(errors="replace"))
            async for event in events:
                assembler.feed(event)
        if tag_filter:
            tag_filter.flush()
        if (response := assembler.response()) is None:
            raise ProviderError("The stream closed before its final event.", kind="stream_closed", retryable=True)
        return response

    async def _post(self, path: str, request: WireRequest, **arguments: Any) -> Any:
        # Never the SDK's retries, also on the user's client: each attempt needs a hold of its own.
        options: dict[str, Any] = {"max_retries": 0, "headers": request.headers, "params": {}}
        arguments |= {"body": json.loads(request.body)} if self._edits_body else {"content": request.body}
        token = _is_posting.set(True)
        try:
            if not isinstance(self.account, UsersClient):
                return await self._post_with_limits(path, options, arguments)
            answer = await self._own_client.post(path, options=options, **arguments)
            await self.account.note_connection(answer.response if arguments.get("stream") else answer)
            return answer
        except self.sdk.APIError as error:
            if isinstance(self.account, UsersClient) and isinstance(error, self.sdk.APIStatusError):
                await self.account.note_connection(error.response)
            raise
        except Exception as error:
            # An SDK's middleware can also fail after the reply has come.
            if failed_before_sending(error) and not getattr(self.client, "middleware", None):
                raise not_prepared(error) from error
            raise
        finally:
            _is_posting.reset(token)

    async def _post_with_limits(self, path: str, options: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """Post through our own client, with the two time limits that the SDK leaves out on aiohttp."""
        import httpx2

        client, free_sockets, _ = self._pool.current
        limits_s = httpx2.Timeout(client.timeout)
        if self.stream_idle_s and arguments.get("stream") and client.timeout == self.sdk.DEFAULT_TIMEOUT:
            options["timeout"] = httpx2.Timeout(**limits_s.as_dict() | {"read": self.stream_idle_s})
        # aiohttp's limit on reading starts only once the body is written, and a server may never take the body.
        async with free_sockets, asyncio.timeout(limits_s.write and limits_s.read and limits_s.write + limits_s.read):
            return await client.post(path, options=options, **arguments)
