"""A client that outlasts its connections, with one list of tools that all runs share."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from symloop.mcp.connection import Connection, describe_without_secrets
from symloop.mcp.transports import NotSent, Transport

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import Tool

T = TypeVar("T")

LIST_EVERY_S = 60.0
BRIEF_WAIT_S = 1.0
"""How long runs wait for a listing when they can do without it, or when the last one never came."""
MAX_PAGES = 1000


class _Listing(NamedTuple):
    ended: Future[None]
    connection: Connection
    started_at: float
    wait_until: float


class ReconnectingClient:
    """Keeps one connection to a server at a time, and opens another when it drops."""

    def __init__(self, transport: Transport, timeout_s: float) -> None:
        self._transport, self._timeout_s = transport, timeout_s
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._listing: _Listing | None = None
        self._tools: list[Tool] | None = None
        self._failure: str | None = None
        self._is_slow = False
        self.instructions = ""
        """What the server said about its tools when they were last listed."""

    async def tools(self) -> list[Tool]:
        """The newest list, which is the same object until another comes. Raises `NotSent` if none ever has."""
        listing = self._current_listing()
        if not listing.ended.done():
            await asyncio.wait([asyncio.wrap_future(listing.ended)], timeout=listing.wait_until - time.monotonic())
            self._is_slow = time.monotonic() >= listing.wait_until
        if self._tools is None:
            raise NotSent(self._failure or "it has not answered in time")
        return self._tools

    async def request(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request. It is sent again only if it is known not to have reached the server."""
        used_before, connection = self._connection, self._connect()
        try:
            return await asyncio.wrap_future(connection.submit(request))
        except NotSent:
            if connection.is_usable or connection is not used_before:
                raise
        # It was only the old connection that had gone, and nothing has reached the server.
        return await asyncio.wrap_future(self._connect().submit(request))

    def end(self) -> None:
        """Begin to disconnect, without waiting."""
        if self._connection:
            self._connection.end()

    def close(self) -> None:
        """Disconnect, and wait until a child process has stopped."""
        if self._connection:
            self._connection.close()

    def _connect(self) -> Connection:
        with self._lock:
            if self._connection is None or not self._connection.is_usable:
                self._connection = Connection(self._transport, self._timeout_s)
            return self._connection

    def _current_listing(self) -> _Listing:
        with self._lock:
            now = time.monotonic()
            if self._listing is None or self._is_outdated(self._listing, now):
                connection, ended = self._connect(), Future[None]()
                connection.tools_changed = False
                wait_s = self._timeout_s if self._tools is None and not self._is_slow else BRIEF_WAIT_S
                self._listing = _Listing(
                    ended, connection, started_at=now, wait_until=now + min(wait_s, self._timeout_s)
                )
                connection.submit(self._list).add_done_callback(lambda listed: self._record_listing(listed, ended))
            return self._listing

    def _is_outdated(self, listing: _Listing, now: float) -> bool:
        if now - listing.started_at > max(LIST_EVERY_S, 2 * self._timeout_s):
            return True
        may_have_changed = listing.connection.tools_changed or listing.connection is not self._connection
        return listing.ended.done() and (self._tools is None or may_have_changed)

    async def _list(self, client: Client) -> list[Tool]:
        tools: list[Tool] = []
        cursor = None
        async with asyncio.timeout(self._timeout_s):
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    self.instructions = client.instructions or ""
                    return tools
        raise NotSent(f"its list of tools has more than {MAX_PAGES} pages")

    def _record_listing(self, listed: Future[list[Tool]], ended: Future[None]) -> None:
        try:
            self._tools, self._failure = listed.result(), None
        except Exception as error:
            self._failure = describe_without_secrets(error)
            if self._tools is not None:  # Otherwise the run is told, and logs it.
                logging.getLogger("symloop").warning("MCP server %r: %s", self._transport.label, self._failure)
        ended.set_result(None)
