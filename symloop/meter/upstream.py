"""Sending a request through the client's own HTTP client, sync or async.

The response is read as fast as it comes, whatever the application does with it. So a stream that is dropped half read
still gets to its usage, and its hold ends.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, closing
from typing import Any, NamedTuple, Protocol

import httpx2

from symloop.meter.threads import run_in_thread
from symloop.providers.connections import when_loop_ends

_reading: set[asyncio.Task[None]] = set()


class Head(NamedTuple):
    """The start of a response."""

    status: int
    headers: list[tuple[bytes, bytes]]
    is_stream: bool = False
    """Whether the body is server-sent events."""
    is_ours: bool = False
    """Whether the meter has answered in the provider's place."""

    @classmethod
    def of(cls, status: int, headers: list[tuple[bytes, bytes]]) -> Head:
        """The head for a response's body once that is no longer compressed."""
        named = {name.lower(): value for name, value in headers}
        is_stream = status < 300 and b"text/event-stream" in named.get(b"content-type", b"")
        if b"content-encoding" in named or is_stream:
            headers = [each for each in headers if each[0].lower() not in (b"content-encoding", b"content-length")]
        return cls(status, headers, is_stream=is_stream)


class Listener(Protocol):
    """Is told of a response as it arrives, in any one thread."""

    def head(self, head: Head) -> None:
        """The status and the headers have come."""

    def chunk(self, data: bytes) -> None:
        """More of the body has come. It is no longer compressed."""

    def end(self, error: Exception | None) -> None:
        """The body is complete, or the request has failed."""


class Upstream(Protocol):
    """The way to the provider."""

    @property
    def is_closed(self) -> bool:
        """Whether the application has closed its client."""

    def start(self, request: httpx2.Request, listener: Listener) -> Callable[[], object]:
        """Begin to send the request once, with no redirects. Returns a function that gives it up."""


class SyncUpstream:
    """A sync client. Each request is sent from a thread of ours, so that it can outlast the caller's wait."""

    def __init__(self, client: httpx2.Client) -> None:
        self.client = client

    @property
    def is_closed(self) -> bool:
        """Whether the application has closed its client."""
        return self.client.is_closed

    def open(self, request: httpx2.Request) -> httpx2.Response:
        """Send the request, and give the response with its body unread."""
        return self.client.send(_for(self.client, request), stream=True, follow_redirects=False)

    def start(self, request: httpx2.Request, listener: Listener) -> Callable[[], object]:
        """Begin to send the request. Returns a function that gives it up at its next chunk."""
        given_up = threading.Event()

        def read() -> None:
            try:
                with closing(self.open(request)) as response:
                    listener.head(Head.of(response.status_code, response.headers.raw))
                    for data in response.iter_bytes():
                        if given_up.is_set():
                            return
                        listener.chunk(data)
            except Exception as error:
                listener.end(error)
            else:
                listener.end(None)

        run_in_thread(read)
        return given_up.set


class AsyncUpstream:
    """An async client, or a function that makes one for each event loop, since a socket belongs to its loop."""

    def __init__(self, client: httpx2.AsyncClient | Callable[[], httpx2.AsyncClient]) -> None:
        self._source = client
        self._by_loop: dict[asyncio.AbstractEventLoop, tuple[httpx2.AsyncClient, AsyncGenerator[None]]] = {}
        self._was_closed = False

    @property
    def is_closed(self) -> bool:
        """Whether the application has closed its client."""
        return self._was_closed if callable(self._source) else self._source.is_closed

    async def open(self, request: httpx2.Request) -> httpx2.Response:
        """Send the request, and give the response with its body unread."""
        client = await self._client()
        return await client.send(_for(client, request), stream=True, follow_redirects=False)

    def start(self, request: httpx2.Request, listener: Listener) -> Callable[[], object]:
        """Begin to send the request. Returns a function that gives it up."""
        return read_in_task(self._read(request, listener), listener)

    async def close(self) -> None:
        """Close the client, or the running loop's. Those of other loops are closed as their loops end."""
        self._was_closed = True
        if not callable(self._source):
            await self._source.aclose()
        elif made := self._by_loop.get(asyncio.get_running_loop()):
            await made[1].aclose()

    async def _read(self, request: httpx2.Request, listener: Listener) -> None:
        async with aclosing(await self.open(request)) as response:
            listener.head(Head.of(response.status_code, response.headers.raw))
            async for data in response.aiter_bytes():
                listener.chunk(data)

    async def _client(self) -> httpx2.AsyncClient:
        if not callable(self._source):
            return self._source
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._by_loop[loop] = self._source(), await when_loop_ends(lambda: self._by_loop.pop(loop)[0].aclose())
        return self._by_loop[loop][0]


def read_in_task(reading: Coroutine[Any, Any, None], listener: Listener) -> Callable[[], object]:
    """Run `reading`, and tell the listener how it ended. Returns a function that gives it up."""

    def end(task: asyncio.Task[None]) -> None:
        _reading.discard(task)
        error = httpx2.ReadError("The request was given up.") if task.cancelled() else task.exception()
        listener.end(error if isinstance(error, Exception | None) else httpx2.ReadError("The request was interrupted."))

    task = asyncio.create_task(reading)
    _reading.add(task)  # The loop holds tasks only weakly.
    task.add_done_callback(end)
    return task.cancel


def _for(client: Any, request: httpx2.Request) -> Any:
    """OpenAI's SDK also takes a client of the older httpx, which sends only requests of its own class."""
    if isinstance(client, httpx2.Client | httpx2.AsyncClient):
        return request
    headers, extensions = request.headers.raw, request.extensions
    return client.build_request(
        request.method, str(request.url), content=request.read(), headers=headers, extensions=extensions
    )
