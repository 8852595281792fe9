"""One connection to a server, from its start to its drop.

It has a thread and an event loop of its own. The client must be opened and closed by one task, and must outlive
the loops of the runs that share it.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from symloop.mcp.transports import NotSent, Transport, relayed

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")

_THREAD_NAME = "symloop-mcp"
_open: set[Connection] = set()


class Lost(Exception):
    """The request was sent, and no answer will come."""


class Connection:
    """Connects on construction."""

    def __init__(self, transport: Transport, timeout_s: float) -> None:
        self.tools_changed = False
        self._transport, self._timeout_s = transport, timeout_s
        self._pid = os.getpid()
        self._client: Future[Client] = Future()
        self._ending: Future[None] = Future()
        self._requests: set[asyncio.Task[object]] = set()
        for future in (self._client, self._ending):
            future.set_running_or_notify_cancel()  # One waiter that gives up must not cancel it for all.
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._live, name=_THREAD_NAME, daemon=True)
        _open.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return not self._ending.done() and self._pid == os.getpid()  # A fork inherits us but not our thread.

    def submit(self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """Make a request once connected. It can fail with `NotSent` or `Lost`; cancelling it tells the server."""
        with self._lock:
            if self.is_usable:
                return asyncio.run_coroutine_threadsafe(self._make(request), self._loop)
        failed: Future[T] = Future()
        failed.set_exception((self._client.done() and self._client.exception()) or _closed())
        return failed

    def end(self) -> None:
        """Begin to disconnect, and to stop a child process."""
        with self._lock:
            if self.is_usable:
                self._ending.set_result(None)

    def close(self) -> None:
        self.end()
        self._thread.join()

    def _live(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())
        _open.discard(self)

    async def _serve(self) -> None:
        holding = asyncio.create_task(self._hold())
        await asyncio.wrap_future(self._ending)
        await holding
        await asyncio.gather(*self._requests, return_exceptions=True)

    async def _hold(self) -> None:
        failure = _closed()
        try:
            import anyio
            from mcp import Client

            # The package shields its stopping of a child from anyio's cancellation only.
            with anyio.move_on_after(self._timeout_s) as scope:
                ending = asyncio.wrap_future(self._ending)
                ending.add_done_callback(lambda _: None if self._client.done() else scope.cancel())
                transport = relayed(self._transport, self.end)
                async with Client(
                    transport, message_handler=self._hear, cache=None, validate_tool_results=False
                ) as client:
                    scope.deadline = float("inf")
                    self._client.set_result(client)
                    await asyncio.wait([ending])
            if not self._ending.done():
                failure = NotSent(f"no answer within {self._timeout_s:g} s")
        except Exception as error:
            failure = NotSent(reason_for(error))
        finally:
            if not self._client.done():
                self._client.set_exception(failure)
            self.end()

    async def _make(self, request: Callable[[Client], Awaitable[T]]) -> T:
        from httpx2 import ConnectError, ConnectTimeout
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        if task := asyncio.current_task():
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
        client = await asyncio.wrap_future(self._client)
        if not self.is_usable:
            raise _closed()
        try:
            return await request(client)
        except SessionNotFoundError:
            self.end()
            raise NotSent("it has lost our session") from None
        except ConnectionClosedError as error:
            # Over HTTP one broken request says nothing of the others, so the connection stays.
            # A GET that cannot connect was to resume the answer to a request that had arrived.
            if isinstance(cause := error.__cause__, ConnectError | ConnectTimeout) and cause.request.method == "POST":
                raise NotSent(reason_for(error)) from None
            raise Lost from None

    async def _hear(self, message: object) -> None:
        self.tools_changed |= getattr(message, "method", "") == "notifications/tools/list_changed"


def _closed() -> NotSent:
    return NotSent("it closed the connection")


def reason_for(error: BaseException) -> str:
    """Other libraries' messages can quote a URL, a header or a command."""
    from mcp.shared.exceptions import ConnectionClosedError, MCPError

    match error:
        case NotSent():
            return str(error)
        case BaseExceptionGroup():
            return reason_for(error.exceptions[0])
        case BaseException(__cause__=BaseException() as cause):
            return reason_for(cause)
        case OSError(errno=int(number)) if number > 0 and type(error).__module__ == "builtins":
            return os.strerror(number)
        case ConnectionClosedError() | Lost():
            return str(_closed())
        case MCPError():
            return f"it refused with error {error.code}"
    return type(error).__name__


@atexit.register
def _close_all() -> None:
    connections = list(_open)
    for connection in connections:
        connection.end()
    for connection in connections:
        with suppress(KeyboardInterrupt):
            connection.close()


# These log whole URLs, session ids and messages. Their records from the application's own clients still pass.
for _name in ("httpx2", "mcp.client.streamable_http", "mcp.client.stdio"):
    logging.getLogger(_name).addFilter(lambda record: record.threadName != _THREAD_NAME)
