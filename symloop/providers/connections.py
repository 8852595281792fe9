"""SDK clients and their sockets, each of which belongs to the event loop that opened it."""

from __future__ import annotations

import asyncio
import functools
import re
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple
from weakref import WeakSet

from symloop.errors import ConfigError
from symloop.providers.base import Account
from symloop.providers.failures import not_sent

_MAX_CONNECTIONS = 1000
# A connection that the server closes just as we use it leaves an uncertain charge, so we close idle ones first.
_IDLE_S = 5
# Networks drop a connection that is silent while a long reply is written. These are the Anthropic SDK's figures.
_TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


class Connection(NamedTuple):
    """An SDK client in one event loop."""

    client: Any
    free_sockets: asyncio.Semaphore
    """Requests queue here, because the HTTP library would count their wait against its short limit on connecting."""
    closer: AsyncGenerator[None]


class ClientPool(Account):
    """Our SDK clients for one endpoint and key: one for each event loop, since a socket belongs to its loop."""

    def __init__(self) -> None:
        self._by_loop: dict[asyncio.AbstractEventLoop, Connection] = {}

    @property
    def current(self) -> Connection:
        """The running loop's client. `open` must have been called in that loop."""
        return self._by_loop[asyncio.get_running_loop()]

    async def open(self, make_client: Callable[[], Any]) -> None:
        """Make a client for the running loop, unless it has one. It is closed when the loop ends."""
        loop = asyncio.get_running_loop()
        if loop in self._by_loop:
            return
        client = make_client()

        async def close() -> None:
            del self._by_loop[loop]
            await client.close()

        self._by_loop[loop] = Connection(client, asyncio.Semaphore(_MAX_CONNECTIONS), await when_loop_ends(close))


@functools.lru_cache(maxsize=64)
def shared_pool(*identity: object) -> ClientPool:
    """The one pool for an endpoint and key, so that every agent that uses them shares its connections."""
    return ClientPool()


class UsersClient(Account):
    """Follows which event loop a user's own client has connections in.

    The client would reuse them in the next `asyncio.run`, where a request is sent but its reply cannot be read. So we
    close them as their loop ends, and the client opens new ones. Where that cannot be done, we refuse before sending.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: WeakSet[Any] = WeakSet()
        self._are_headers_checked = False
        self._closer: AsyncGenerator[None] | None = None

    def check(self, client: Any) -> None:
        """Raise an error if the client cannot send from the running loop."""
        if client.is_closed():
            raise ConfigError("The provider's client has been closed. Keep it open for as long as the agent runs.")
        if not self._are_headers_checked:
            strip_keys(client)
            for name, value in client.default_headers.items():
                if isinstance(value, str) and not re.fullmatch(r"[\t -~]*", value):
                    raise not_sent(f"The client's header {name} has a line break or a character that is not ASCII.")
            self._are_headers_checked = True
        if self._loop not in (None, asyncio.get_running_loop()):
            raise ConfigError(
                "The provider's client has connections in another event loop, and cannot be used in this one. Make a "
                "client for each event loop, or give base_url= and api_key= instead of a client."
            )

    async def note_connection(self, response: Any) -> None:
        """Remember the connection that this HTTP response came over."""
        if "http_version" not in response.extensions:  # An in-process transport has none.
            return
        stream = response.extensions.get("network_stream")  # aiohttp gives none, and is tied to its loop for good.
        if stream is not None:
            self._streams.add(stream)
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            if stream is not None:
                self._closer = await when_loop_ends(self._close_streams)

    async def _close_streams(self) -> None:
        for stream in list(self._streams):
            await stream.aclose()
        self._loop, self._streams = None, WeakSet()


def strip_keys(client: Any) -> None:
    """Drop white space around the client's key, as a file or a shell leaves it. No HTTP library would send that."""
    for name in ("api_key", "auth_token"):
        key = getattr(client, name, None)
        if isinstance(key, str) and not re.fullmatch(r"[!-~]*", key):
            if not re.fullmatch(r"[ -~]*", key.strip()):
                raise not_sent("The API key has a line break or a character that is not ASCII in it. Copy it again.")
            setattr(client, name, key.strip())


async def when_loop_ends(clean_up: Callable[[], Awaitable[None]]) -> AsyncGenerator[None]:
    """Have `clean_up` run just before the running loop closes. The caller must keep the result until then."""

    # asyncio has no hook for this, but a loop finalises its async generators before it closes.
    async def wait() -> AsyncGenerator[None]:
        try:
            yield
        finally:
            await clean_up()

    await anext(waiting := wait())
    return waiting


def http_client(sdk: Any) -> Any:
    """The SDK's own HTTP client, on aiohttp, which takes about 40% less CPU than its default transport."""
    from urllib.request import getproxies

    if getproxies().keys() - {"no"}:
        return sdk.DefaultAsyncHttpxClient()  # A client that is given a transport ignores the proxy variables.

    import aiohttp
    from httpx_aiohttp.httpx2 import AiohttpTransport

    session = aiohttp.ClientSession(connector=tcp_connector(), cookie_jar=aiohttp.DummyCookieJar())
    return sdk.DefaultAioHttpClient(transport=AiohttpTransport(client=session))


def tcp_connector() -> Any:
    """Connections for aiohttp that are kept open briefly, and are probed while a long reply is written."""
    import aiohttp
    import httpx2

    return aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_IDLE_S, ssl=httpx2.create_ssl_context(), socket_factory=_keep_alive_socket
    )


def _keep_alive_socket(address: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, *_ = address
    made = socket.socket(family, kind, protocol)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _TCP_KEEP_ALIVE.items():
        if hasattr(socket, name):  # Each system has only some of them.
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
