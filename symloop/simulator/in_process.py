"""An httpx2 transport that hands requests straight to the simulator, and fails as a socket would."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import httpx2

from symloop.simulator.wire import Handler, Response


class Transport(httpx2.AsyncBaseTransport):
    """Passes each request to a handler, with no socket."""

    def __init__(self, handle: Handler) -> None:
        self._handle = handle

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        timeout_s = request.extensions.get("timeout", {}).get("read")
        raw = await request.aread()
        try:
            async with asyncio.timeout(timeout_s):
                response = await self._handle(request.method, request.url.path, dict(request.headers), raw)
        except TimeoutError:
            raise httpx2.ReadTimeout("The simulator did not answer in time.") from None
        if response.ending == "unanswered":
            raise httpx2.RemoteProtocolError("Server disconnected without sending a response.")
        headers = {"content-type": response.content_type, **response.headers}
        return httpx2.Response(response.status, headers=headers, stream=_Body(response, timeout_s))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: Response, timeout_s: float | None) -> None:
        self._response = response
        self._timeout_s = timeout_s

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._response.chunks:
            await asyncio.sleep(0)
            yield chunk
        if self._response.ending == "dropped":
            raise httpx2.RemoteProtocolError("Server disconnected without sending the whole body.")
        if self._response.ending == "stalled":
            await asyncio.wait([asyncio.Future()], timeout=self._timeout_s)
            raise httpx2.ReadTimeout("The simulator fell silent.")
