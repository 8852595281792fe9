"""Sending ready bytes through an official SDK. The two SDKs share a generator, and so share this."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import json
import os
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary

from symloop.errors import ConfigError, ProviderError, SymloopError
from symloop.messages import Reply, json_bytes
from symloop.models import Prices, find_model
from symloop.models.catalog import checked_prices
from symloop.providers.base import Account, Progress, Provider, WireRequest
from symloop.providers.failures import classify
from symloop.providers.unlogged import IS_POSTING
from symloop.providers.wire import RequestHead, Wire

NO_CONVERSE = (
    "Bedrock's Converse API is out of scope. For Claude on Bedrock, "
    "use symloop.providers.Anthropic(ID, anthropic.AsyncAnthropicBedrock())."
)
# The SDKs insist on a key, and a local server ignores it.
_NO_KEY = "none"


class Assembler(Protocol):
    """Rebuilds from a stream's events the response that the provider would have sent whole."""

    def feed(self, event: Any) -> None: ...

    def response(self) -> Any:
        """None unless the stream's final event arrived."""


class _Pool(Account):
    """Our own clients for one endpoint: one for each event loop, since connections belong to a loop."""

    def __init__(self) -> None:
        self.clients: dict[asyncio.AbstractEventLoop, tuple[Any, AsyncGenerator[None]]] = {}

    async def adopt(self, client: Any) -> None:
        loop = asyncio.get_running_loop()

        # A loop finalises its async generators before it closes: the one hook for cleaning up after it.
        async def closer() -> AsyncGenerator[None]:
            try:
                yield
            finally:
                del self.clients[loop]
                await client.close()

        self.clients[loop] = (client, waiting := closer())
        await anext(waiting)


@functools.lru_cache(maxsize=64)
def _shared_pool(*identity: object) -> _Pool:
    return _Pool()


_accounts: WeakKeyDictionary[object, Account] = WeakKeyDictionary()


class SdkProvider(Provider):
    """`client` is one of the SDK's async clients. Without it, we make one from `base_url` and `api_key`, or else from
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
        self._check(client, base_url, api_key)
        self._own_client, self._base_url, self._api_key = client, base_url, api_key
        self.client_classes = " ".join(kind.__name__ for kind in type(client).__mro__)
        self.url = str(client.base_url) if client else base_url or self._variable("BASE_URL") or self.default_url
        if client is None and re.search(r"//[^/]*@|\?", self.url):
            raise ConfigError(
                "The base URL has a user name or a query, which the SDK cannot use. Pass a client of your own, "
                "with default_headers or default_query."
            )
        self.model = find_model(f"{self.platform_name()}:{model}", self.url, checked_prices(prices))
        self.options = dict(options or {})
        environment = sorted(
            (name, os.environ[name]) for name in os.environ if name.startswith(self.environment_prefix)
        )
        self._pool = _shared_pool(self.environment_prefix, base_url, api_key, *environment)
        self.account = self._pool if client is None else _accounts.setdefault(client, Account())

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
    def make_wire(self, head: RequestHead) -> Wire: ...

    @abstractmethod
    def assembler(self, progress: Progress) -> Assembler: ...

    @abstractmethod
    def read_reply(self, response: Any, request: WireRequest) -> Reply: ...

    def platform_name(self) -> str:
        return self.platform

    def client_settings(self) -> dict[str, Any]:
        """The SDK reads its own variables. The credentials in them are for the address in them, and no other."""
        return self.isolated(self._base_url, self._api_key) if self._base_url else {"api_key": self._api_key or None}

    def isolated(self, base_url: str, api_key: str | None) -> dict[str, Any]:
        """Settings for a client that sends none of the keys or headers in the SDK's variables."""
        custom = os.environ.get(f"{self.sdk_name.upper()}_CUSTOM_HEADERS", "")
        names = ["OpenAI-Organization", "OpenAI-Project", *re.findall(r"^\s*([^:\n]+?)\s*:", custom, re.MULTILINE)]
        authorization = f"Bearer {api_key or _NO_KEY}"
        headers = {name: authorization if name.lower() == "authorization" else self.sdk.omit for name in names}
        return {"base_url": base_url, "api_key": api_key or _NO_KEY, "default_headers": headers}

    def missing_key(self) -> ProviderError:
        message = f"No API key was found. Set {self.environment_prefix}API_KEY, or give the provider api_key=."
        return ProviderError(message, kind="authentication_error", status=401, maybe_billed=False)

    def _variable(self, name: str) -> str | None:
        return os.environ.get(self.environment_prefix + name) or None

    @functools.cached_property
    def sdk(self) -> Any:
        return importlib.import_module(self.sdk_name)

    @functools.cached_property
    def _http(self) -> Any:
        return importlib.import_module("symloop.providers.http")

    @property
    def client(self) -> Any:
        return self._own_client or self._pool.clients[asyncio.get_running_loop()][0]

    def wire(self, head: RequestHead) -> Wire:
        return self.make_wire(replace(head, options={**head.options, **self.options}))

    async def prepare(self) -> None:
        if self._own_client is None and asyncio.get_running_loop() not in self._pool.clients:
            settings = self.client_settings()
            client = getattr(self.sdk, self.client_name)(http_client=self._http.http_client(self.sdk), **settings)
            await self._pool.adopt(client)

    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        try:
            response = await (self._stream(request, progress) if request.streamed else self._whole(self.path, request))
            return self.read_reply(response, request)
        except SymloopError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and "authentication" in str(error):
                raise self.missing_key() from error
            raise classify(error, self.sdk) from error

    async def count_tokens(self, request: WireRequest) -> int | None:
        if self.count_path is None:
            return None
        fields = {name: value for name, value in json.loads(request.body).items() if name in self.counted_fields}
        try:
            count = await self._whole(self.count_path, request._replace(chunks=[json_bytes(fields)]))
            return int(count.get("input_tokens") or count["inputTokens"])  # The second is Bedrock's.
        except Exception:
            return None  # Not every server counts, and the looser bound still holds.

    async def _whole(self, path: str, request: WireRequest) -> Any:
        import httpx2

        return json.loads((await self._post(path, request, cast_to=httpx2.Response)).content)

    async def _stream(self, request: WireRequest, progress: Progress) -> Any:
        assembler = self.assembler(progress)
        events = await self._post(
            self.path, request, cast_to=object, stream=True, stream_cls=self.sdk.AsyncStream[object]
        )
        async with events:
            # A lead streams for its followers' sake, without the user asking, so the server may not be able to.
            if events.response.headers.get("content-type", "").startswith("application/json"):
                return json.loads(await events.response.aread())
            async for event in events:
                assembler.feed(event)
        if (response := assembler.response()) is None:
            raise ProviderError("The stream closed before its final event.", kind="stream_closed", retryable=True)
        return response

    async def _post(self, path: str, request: WireRequest, **arguments: Any) -> Any:
        client, headers = self.client, request.headers
        if self._own_client is None:
            arguments["content"] = upload = self._http.Upload(request.chunks)
            path, headers = _url(client.base_url, path), {**headers, "Content-Length": str(upload.size)}
        elif re.search("Bedrock|Vertex|Azure", self.client_classes):  # These move the model into the URL or add fields.
            arguments["body"] = json.loads(request.body)
        else:  # Its hooks may read or sign the body.
            arguments["content"] = request.body
        token = IS_POSTING.set(True)
        try:
            # Never the SDK's retries, also on the user's client: each attempt needs a hold of its own.
            return await client.post(path, options={"max_retries": 0, "headers": headers, "params": {}}, **arguments)
        finally:
            IS_POSTING.reset(token)


@functools.lru_cache(maxsize=64)
def _url(base_url: Any, path: str) -> str:
    """Left to the SDK, this join would be a twentieth of each request's CPU."""
    return str(base_url.copy_with(raw_path=base_url.raw_path + path[1:].encode()))
