"""httpx2 clients whose model calls go through a meter, and from there through the application's own client."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any

import httpx2

from symloop.logs import log
from symloop.meter.apis import api_at, is_on_subscription
from symloop.meter.billing import CallScope
from symloop.meter.engine import Engine, read_call
from symloop.meter.exchange import Exchange, start
from symloop.meter.refusals import Refusal
from symloop.meter.relay import Delivery, Part
from symloop.meter.upstream import AsyncUpstream, Head, SyncUpstream, Upstream
from symloop.runtime import background_loop, current_caller

_HAS_OWN_AUTH = "symloop_has_own_auth"


class _Metered:
    def __init__(self, engine: Engine, current_scope: Callable[[], CallScope]) -> None:
        self.engine, self._current_scope = engine, current_scope

    def _exchange(self, request: httpx2.Request, upstream: Upstream, put: Callable[[Part], object]) -> Exchange | None:
        """None for a request that passes as it is. Raises `Refusal` for one that may not."""
        # The SDK's own credentials, such as a workload identity, use the same kind of token and are billed.
        if is_on_subscription(request) and not request.extensions.get(_HAS_OWN_AUTH):
            log("info", "subscription_request_not_metered")
            return None
        scope, caller = self._current_scope(), current_caller()
        run = caller.run if caller else None
        body = read_call(request, has_budget=self.engine.billing.has_budget(scope, run))
        if body is None:
            return None
        return Exchange(
            engine=self.engine,
            http=request,
            body=body,
            scope=scope,
            caller=run,
            upstream=upstream,
            delivery=Delivery(put),
        )


class SyncTransport(_Metered, httpx2.BaseTransport):
    """The accounting runs on a background event loop, while the calling thread waits for the response."""

    def __init__(self, engine: Engine, current_scope: Callable[[], CallScope], upstream: SyncUpstream) -> None:
        super().__init__(engine, current_scope)
        self.upstream = upstream

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        """Meter one attempt."""
        if api_at(request.url.path):
            request.read()
        parts: queue.SimpleQueue[Part] = queue.SimpleQueue()
        try:
            exchange = self._exchange(request, self.upstream, parts.put)
        except Refusal as refusal:
            return refusal.response()
        if exchange is None:
            response = self.upstream.open(request)
            return _response(
                Head.of(response.status_code, response.headers.raw), _SyncBody(response.iter_bytes(), response.close)
            )
        with suppress(RuntimeError):
            # This blocks the thread's own loop, so the holds of the calls on that loop would never end.
            exchange.waits_for_room = not asyncio.get_running_loop()
        loop, started = background_loop("symloop-meter"), list[asyncio.Task[None]]()
        loop.call_soon_threadsafe(lambda: started.append(start(exchange)))

        def leave() -> None:
            if not exchange.delivery.is_over:
                loop.call_soon_threadsafe(lambda: started[0].cancel())

        try:
            head = _as_head(parts.get())
        except BaseException:  # Ctrl-C too.
            leave()
            raise
        return _response(head, _SyncBody(map(_as_bytes, iter(parts.get, None)), leave))

    def close(self) -> None:
        """Close the application's client, as an SDK's copy of a client does."""
        self.upstream.client.close()


class AsyncTransport(_Metered, httpx2.AsyncBaseTransport):
    """All runs on the caller's event loop."""

    def __init__(self, engine: Engine, current_scope: Callable[[], CallScope], upstream: AsyncUpstream) -> None:
        super().__init__(engine, current_scope)
        self.upstream = upstream

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Meter one attempt."""
        if api_at(request.url.path):
            await request.aread()
        parts: asyncio.Queue[Part] = asyncio.Queue()
        try:
            exchange = self._exchange(request, self.upstream, parts.put_nowait)
        except Refusal as refusal:
            return refusal.response()
        if exchange is None:
            response = await self.upstream.open(request)
            return _response(
                Head.of(response.status_code, response.headers.raw), _AsyncBody(response.aiter_bytes(), response.aclose)
            )
        task = start(exchange)

        async def leave() -> None:
            if not exchange.delivery.is_over and task.cancel():
                await asyncio.wait([task])  # Only until it has handed its reply on, to be read in the background.

        try:
            head = _as_head(await parts.get())
        except BaseException:
            await leave()
            raise
        return _response(head, _AsyncBody(_chunks_of(parts), leave))

    async def aclose(self) -> None:
        """Close the application's client, as an SDK's copy of a client does."""
        await self.upstream.close()


class MeteredClient(httpx2.Client):
    """A sync client on a `SyncTransport`."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Send a request, noting whether the SDK adds its credentials only now."""
        request.extensions[_HAS_OWN_AUTH] = isinstance(options.get("auth"), httpx2.Auth)
        return super().send(request, **options)


class AsyncMeteredClient(httpx2.AsyncClient):
    """An async client on an `AsyncTransport`."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Send a request, noting whether the SDK adds its credentials only now."""
        request.extensions[_HAS_OWN_AUTH] = isinstance(options.get("auth"), httpx2.Auth)
        return await super().send(request, **options)


async def _chunks_of(parts: asyncio.Queue[Part]) -> AsyncIterator[bytes]:
    """The body of a response whose head has been taken from the queue."""
    while (part := await parts.get()) is not None:
        yield _as_bytes(part)


class _SyncBody(httpx2.SyncByteStream):
    def __init__(self, chunks: Iterator[bytes], close: Callable[[], None]) -> None:
        self._chunks, self._close = chunks, close

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        self._close()


class _AsyncBody(httpx2.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes], close: Callable[[], Any]) -> None:
        self._chunks, self._close = chunks, close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._close()


def _response(head: Head, body: _SyncBody | _AsyncBody) -> httpx2.Response:
    return httpx2.Response(head.status, headers=head.headers, stream=body)


def _as_head(part: Part) -> Head:
    if isinstance(part, Exception):
        raise part
    assert isinstance(part, Head)
    return part


def _as_bytes(part: Part) -> bytes:
    if isinstance(part, Exception):
        raise part
    assert isinstance(part, bytes)
    return part
