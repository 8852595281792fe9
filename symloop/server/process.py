"""The server as a process: it listens, and on a signal lets its requests finish and their holds end."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from symloop.errors import ConfigError
from symloop.logs import log
from symloop.server.limits import STALLED_CLIENT_S
from symloop.server.service import Service

_BACKLOG = 2048
_LAST_RESPONSES_S = 3
_LAST_WRITES_S = 5
"""How long the store gets for the last settlements, once the requests have ended."""


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, drain_s: int) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",  # We enter it ourselves, so that a store that cannot be opened is an ordinary error.
            log_level="warning",
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # Longer than clients and load balancers keep an idle connection.
            timeout_graceful_shutdown=drain_s + _LAST_RESPONSES_S,
        )
        super().__init__(config)
        self.service: Service = app.state.service
        self._drain_s = drain_s

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        _exit_within(self._drain_s + _LAST_RESPONSES_S + _LAST_WRITES_S)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.stop_by = time.monotonic() + self._drain_s
        # We cancel late runs before uvicorn does. Its bare 500 would make clients retry, and run tools a second time.
        asyncio.get_running_loop().call_later(self._drain_s, self.service.stop_runs)
        await super().shutdown(sockets)


def _exit_within(seconds: float) -> None:
    """End the process by force if it is still here after this long, as it would be while its store does not answer."""

    def give_up() -> None:
        # Nothing is overspent: another process, or this one after its restart, ends the open holds as uncertain.
        log("warning", "shutdown_timed_out", after_s=seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket, or say why that is not possible."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port.") from None
    # Connections inherit it. Without it each response waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # On Linux, frees the unsent response of a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALLED_CLIENT_S * 1000))
    return listener


async def serve(
    app: FastAPI, listener: socket.socket, drain_s: int, on_ready: Callable[[str], Awaitable[None]]
) -> None:
    """Serve until SIGTERM or SIGINT. Runs that outlast `drain_s` are then cancelled."""
    server = _Server(app, drain_s)
    # Uvicorn raises the signal again when it is done, which would kill the process before its holds are settled.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, server.handle_exit)
    host, port = listener.getsockname()[:2]
    try:
        async with server.service.running():
            await on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
            gc.freeze()  # What is loaded by now stays for good, and need not slow down each garbage collection.
            await server.serve([listener])
    finally:
        await server.service.store.close()
