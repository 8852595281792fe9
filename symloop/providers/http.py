"""The HTTP client under the SDK clients that we make. It is slow to import, so it is loaded on first use.

The SDKs' own adapter to aiohttp copies each body twice and each header many times, for a sixth of a step's CPU.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby
from typing import Any
from urllib.request import getproxies

import aiohttp
import httpx2
from aiohttp.abc import AbstractStreamWriter

from symloop.providers.base import Chunk

# Below this, copying bytes costs less than another write to the socket.
_WORTH_A_WRITE_BYTES = 64 * 1024
_MAX_CONNECTIONS = 1000
# A connection that the server closes just as we use it leaves an uncertain charge, so we close first.
_IDLE_S = 5


def http_client(sdk: Any) -> httpx2.AsyncClient:
    """The SDK's own knows the rules of the proxy variables."""
    return sdk.DefaultAioHttpClient() if getproxies().keys() - {"no"} else _Client()


class Upload(aiohttp.Payload, httpx2.AsyncByteStream):
    """A body that is sent from where it lies, and so is never held whole while its reply is awaited."""

    _autoclose = True
    limit_s: float | None = None

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__(chunks)
        self._size = sum(map(len, chunks))

    async def write(self, writer: AbstractStreamWriter) -> None:
        if (self._size or 0) < _WORTH_A_WRITE_BYTES:  # Too small to block.
            return await writer.write(b"".join(self._value))
        transport = getattr(writer, "transport", None)
        try:
            async with asyncio.timeout(self.limit_s):  # aiohttp's own limits start once the body is written.
                for chunk in self._writes():
                    await writer.write(chunk)
        except (TimeoutError, asyncio.CancelledError):
            if transport:
                transport.abort()  # Closing would wait for a peer that does not read.
            raise

    async def __aiter__(self) -> AsyncIterator[Any]:
        for chunk in self._writes():
            yield chunk

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)

    def _writes(self) -> Iterator[Chunk]:
        for is_large, chunks in groupby(self._value, lambda chunk: len(chunk) >= _WORTH_A_WRITE_BYTES):
            run = list(chunks)
            yield from run if is_large else [b"".join(run)]


class _Client(httpx2.AsyncClient):
    def __init__(self) -> None:
        self._direct = _Transport()
        super().__init__(transport=self._direct)

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        """This client has no headers, cookies or base URL to merge into what the SDK gives."""
        if not isinstance(content := given.get("content"), Upload):
            return super().build_request(method, url, **given)
        limits_s = httpx2.Timeout(given["timeout"]).as_dict()
        content.limit_s, extensions = limits_s["write"], {"timeout": limits_s}
        return httpx2.Request(
            method, url, params=given["params"], headers=given["headers"], stream=content, extensions=extensions
        )

    async def send(self, request: httpx2.Request, **given: Any) -> httpx2.Response:
        if "auth" in given:  # Credentials that the SDK renews as it goes.
            return await super().send(request, **given)
        response = await self._direct.handle_async_request(request)
        if not given.get("stream"):
            await response.aread()
        return response


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=_MAX_CONNECTIONS, keepalive_timeout=_IDLE_S, ssl=httpx2.create_ssl_context()
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        limits_s = request.extensions["timeout"]
        try:
            response = await self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=request.stream,
                timeout=aiohttp.ClientTimeout(sock_connect=limits_s["connect"], sock_read=limits_s["read"]),
            )
            whole = await response.read() if response.content_type == "application/json" else None
        except (TimeoutError, aiohttp.ClientError) as error:
            raise _for_the_sdk(error) from error
        # aiohttp has decompressed it.
        headers = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        if whole is None:
            return httpx2.Response(response.status, headers=headers, stream=_Download(response), request=request)
        return _Whole(whole, response.status, headers=headers, request=request)

    async def aclose(self) -> None:
        await self._session.close()


class _Whole(httpx2.Response):
    """A response that has been read, and so skips httpx's decoders."""

    def __init__(self, body: bytes, status: int, **given: Any) -> None:
        super().__init__(status, stream=httpx2.ByteStream(body), **given)
        self._body = body

    @property
    def content(self) -> bytes:
        return self._body

    async def aread(self) -> bytes:
        return self._body


class _Download(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.content.readany():
                yield chunk
        except (TimeoutError, aiohttp.ClientError) as error:
            raise _for_the_sdk(error) from error

    async def aclose(self) -> None:
        self._response.release()


def _for_the_sdk(error: Exception) -> httpx2.TransportError:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx2.ConnectTimeout(str(error))
    return httpx2.ReadTimeout(str(error)) if isinstance(error, TimeoutError) else httpx2.NetworkError(str(error))
