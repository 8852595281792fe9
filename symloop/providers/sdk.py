"""Sending ready bytes through an official SDK. The two SDKs share a generator, and so share this."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import json
import os
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from symloop.errors import ConfigError, ProviderError, SymloopError
from symloop.messages import Reply
from symloop.models import find_model
from symloop.providers.base import Account, Progress, Provider, Request
from symloop.providers.failures import classify
from symloop.providers.wire import Briefing, Wire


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


class SdkProvider(Provider):
    sdk_name: ClassVar[str]
    path: ClassVar[str]
    environment_prefix: ClassVar[str]

    def __init__(
        self, platform: str, model_id: str, client: Any, options: Mapping[str, Any] | None, **client_settings: Any
    ) -> None:
        if client is not None and not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise ConfigError(
                f"client is a {type(client).__name__}. Pass one of the {self.sdk_name} SDK's async clients."
            )
        self.model = find_model(f"{platform}:{model_id}")
        self.options = dict(options or {})
        self._own_client = client
        self._client_settings = client_settings
        environment = sorted(
            (name, os.environ[name]) for name in os.environ if name.startswith(self.environment_prefix)
        )
        self._pool = _shared_pool(self.sdk_name, platform, *environment, *sorted(client_settings.items()))
        self.account = self._pool if client is None else Account()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model.name!r})"

    @abstractmethod
    def make_wire(self, briefing: Briefing) -> Wire: ...

    @abstractmethod
    def make_client(self, **settings: Any) -> Any: ...

    @abstractmethod
    def assembler(self, progress: Progress) -> Assembler: ...

    @abstractmethod
    def read_reply(self, response: Any, progress: Progress) -> Reply: ...

    def payload(self, body: bytes) -> dict[str, Any]:
        """How the body is handed to the SDK's `post`."""
        return {"content": body}

    @functools.cached_property
    def sdk(self) -> Any:
        return importlib.import_module(self.sdk_name)

    @property
    def client(self) -> Any:
        return self._own_client or self._pool.clients[asyncio.get_running_loop()][0]

    def wire(self, briefing: Briefing) -> Wire:
        return self.make_wire(replace(briefing, options={**briefing.options, **self.options}))

    async def prepare(self) -> None:
        if self._own_client is None and asyncio.get_running_loop() not in self._pool.clients:
            # aiohttp takes a quarter less CPU per request than the SDKs' default transport.
            await self._pool.adopt(
                self.make_client(http_client=self.sdk.DefaultAioHttpClient(), **self._client_settings)
            )

    async def send(self, request: Request, progress: Progress) -> Reply:
        try:
            response = await (self._stream(request, progress) if request.streamed else self.post(self.path, request))
            return self.read_reply(response, progress)
        except SymloopError:
            raise
        except Exception as error:
            raise classify(error, self.sdk) from error

    async def post(self, path: str, request: Request) -> Any:
        import httpx2

        return json.loads((await self._post(path, request, cast_to=httpx2.Response)).content)

    async def _stream(self, request: Request, progress: Progress) -> Any:
        assembler = self.assembler(progress)
        events = await self._post(
            self.path, request, cast_to=object, stream=True, stream_cls=self.sdk.AsyncStream[object]
        )
        async with events:
            async for event in events:
                assembler.feed(event)
        if (response := assembler.response()) is None:
            raise ProviderError("The stream closed before its final event.", kind="stream_closed", retryable=True)
        return response

    async def _post(self, path: str, request: Request, **reading: Any) -> Any:
        # Never the SDK's retries, also on the user's client: each attempt needs a hold of its own.
        options = {"max_retries": 0, "headers": request.headers}
        return await self.client.post(path, **self.payload(request.body), options=options, **reading)
