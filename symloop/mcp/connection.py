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

from symloop.mcp.results import tolerate_odd_results
from symloop.mcp.translate import tolerate_odd_tools
from symloop.mcp.transports import NotSent, Transport, open_relayed_streams

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")

SUBSCRIBE_WAIT_S = 1.0
LONGEST_RESUBSCRIBE_PAUSE_S = 60.0

_THREAD_NAME = "symloop-mcp"
_open: set[Connection] = set()


class AnswerLost(Exception):
    """The request was sent, and no answer will come."""


class Connection:
    """A connection that starts to open as it is made. Any thread or event loop may use it."""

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
        self._thread = threading.Thread(target=self._run_thread, name=_THREAD_NAME, daemon=True)
        _open.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        """False once it has ended, and in a forked process, which inherits this object but not its thread."""
        return not self._ending.done() and self._pid == os.getpid()

    def submit(self, request: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """Make a request once connected. It can fail with `NotSent` or `AnswerLost`; cancelling it tells the server."""
        with self._lock:
            if self.is_usable:
                return asyncio.run_coroutine_threadsafe(self._make_request(request), self._loop)
        failed: Future[T] = Future()
        failed.set_exception((self._client.done() and self._client.exception()) or _closed_error())
        return failed

    def end(self) -> None:
        """Begin to disconnect, and to stop a child process."""
        with self._lock:
            if self.is_usable:
                self._ending.set_result(None)

    def close(self) -> None:
        """Disconnect, and wait until a child process has stopped."""
        self.end()
        self._thread.join()

    def _run_thread(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())
        _open.discard(self)

    async def _serve(self) -> None:
        keeping_open = asyncio.create_task(self._keep_open())
        await asyncio.wrap_future(self._ending)
        await keeping_open
        await asyncio.gather(*self._requests, return_exceptions=True)

    async def _keep_open(self) -> None:
        failure = _closed_error()
        try:
            import anyio
            from mcp import Client

            # Time out with anyio: under asyncio's own cancellation, the mcp package would leave its child running.
            with anyio.move_on_after(self._timeout_s) as scope:
                ending = asyncio.wrap_future(self._ending)
                ending.add_done_callback(lambda _: None if self._client.done() else scope.cancel())
                transport = open_relayed_streams(self._transport, self.end)
                client = Client(
                    transport,
                    message_handler=self._on_message,
                    middleware=[tolerate_odd_tools, tolerate_odd_results],
                    cache=None,
                    validate_tool_results=False,
                )
                async with client, anyio.create_task_group() as tasks:
                    scope.deadline = float("inf")
                    # Subscribe before the tools are first listed, so that no change falls between the two.
                    subscribed = anyio.Event()
                    tasks.start_soon(self._watch_for_changes, client, subscribed.set)
                    with anyio.move_on_after(SUBSCRIBE_WAIT_S):
                        await subscribed.wait()
                    self._client.set_result(client)
                    await asyncio.wait([ending])
                    tasks.cancel_scope.cancel()
            if not self._ending.done():
                failure = NotSent(f"no answer within {self._timeout_s:g} s")
        except Exception as error:
            failure = NotSent(describe_without_secrets(error))
        finally:
            if not self._client.done():
                self._client.set_exception(failure)
            self.end()

    async def _make_request(self, request: Callable[[Client], Awaitable[T]]) -> T:
        from httpx2 import ConnectError, ConnectTimeout
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        if task := asyncio.current_task():
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
        client = await asyncio.wrap_future(self._client)
        if not self.is_usable:
            raise _closed_error()
        try:
            return await request(client)
        except SessionNotFoundError:
            self.end()
            raise NotSent("it has lost our session") from None
        except ConnectionClosedError as error:
            # Over HTTP one broken request says nothing of the others, so the connection stays.
            # A GET that cannot connect was to resume the answer to a request that had arrived.
            if isinstance(cause := error.__cause__, ConnectError | ConnectTimeout) and cause.request.method == "POST":
                raise NotSent(describe_without_secrets(error)) from None
            raise AnswerLost from None

    async def _watch_for_changes(self, client: Client, subscribed: Callable[[], None]) -> None:
        """From protocol 2026-07-28 on, a server announces new tools only to those who subscribe."""
        from mcp.client.subscriptions import ListenNotSupportedError

        pause_s = 0.0
        while (capability := client.server_capabilities.tools) and capability.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self.tools_changed |= pause_s > 0  # What changed between two subscriptions was not announced.
                    subscribed()
                    if not changes.honored.tools_list_changed:
                        break
                    async for _ in changes:
                        self.tools_changed = True
            except ListenNotSupportedError:  # An older server announces them unasked, to `_on_message`.
                break
            except Exception:  # Without a subscription the tools are still listed again every minute.
                subscribed()
            pause_s = min(2 * pause_s or 1.0, LONGEST_RESUBSCRIBE_PAUSE_S)
            await asyncio.sleep(pause_s)
        subscribed()

    async def _on_message(self, message: object) -> None:
        self.tools_changed |= getattr(message, "method", "") == "notifications/tools/list_changed"


def _closed_error() -> NotSent:
    return NotSent("it closed the connection")


def describe_without_secrets(error: BaseException) -> str:
    """Why a request failed, in our own words. Other libraries' messages can quote a URL, a header or a command."""
    from mcp.shared.exceptions import ConnectionClosedError, MCPError

    match error:
        case NotSent():
            return str(error)
        case BaseExceptionGroup():
            return describe_without_secrets(error.exceptions[0])
        case BaseException(__cause__=BaseException() as cause):
            return describe_without_secrets(cause)
        case OSError(errno=int(number)) if number > 0 and type(error).__module__ == "builtins":
            return os.strerror(number)
        case ConnectionClosedError() | AnswerLost():
            return str(_closed_error())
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
