"""The gateway's connections to the providers. They are aiohttp's, without an httpx2 client's work on top."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from io import BytesIO
from urllib.request import getproxies

import aiohttp
import httpx2

from symloop.meter.upstream import Head, Listener, read_in_task
from symloop.providers.connections import tcp_connector, when_loop_ends

# The SDKs' own limits.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=600)
_MAX_BYTES_AT_ONCE = 2**20  # aiohttp wants a larger body as a file.
_WAIT_FOR_HEADERS_S = 1200  # aiohttp's limit on reading starts only once the body is written.


class Connections:
    """An `Upstream` that lasts as long as its event loop, since replies are read on after the gateway stops."""

    is_closed = False

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._closer: AsyncGenerator[None] | None = None

    def start(self, request: httpx2.Request, listener: Listener) -> Callable[[], object]:
        """Begin to send the request. Returns a function that gives it up."""
        return read_in_task(self._read(request, listener), listener)

    async def _read(self, request: httpx2.Request, listener: Listener) -> None:
        if self._session is None or self._session.closed:
            has_proxy = bool(getproxies().keys() - {"no"})  # Looking for one costs aiohttp a thread for each request.
            self._session = aiohttp.ClientSession(
                connector=tcp_connector(), timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar(), trust_env=has_proxy
            )
            self._closer = await when_loop_ends(self._session.close)
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers.raw]
        content = request.content if len(request.content) <= _MAX_BYTES_AT_ONCE else BytesIO(request.content)
        async with asyncio.timeout(_WAIT_FOR_HEADERS_S):
            response = await self._session.post(str(request.url), data=content, headers=headers, allow_redirects=False)
        async with response:
            listener.head(Head.of(response.status, list(response.raw_headers)))
            async for data in response.content.iter_any():
                listener.chunk(data)
