"""The simulator as an HTTP server on 127.0.0.1, with a thread and an event loop of its own."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from aiohttp import web

from symloop.errors import ConfigError
from symloop.simulator.wire import Handler

_MAX_BATCH_BYTES = 256 * 2**20

_BACKLOG = 2048


@contextmanager
def serve(handle: Handler, port: int) -> Iterator[str]:
    """Serve until the block ends, and give the URL."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"port={port} cannot be used: {error}. Choose another, or 0 for any free one.") from None
    stop: Future[None] = Future()
    thread = threading.Thread(target=asyncio.run, args=[_run(handle, listener, stop)], name="simulator", daemon=True)
    with listener:
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set_result(None)
            thread.join()


async def _run(handle: Handler, listener: socket.socket, stop: Future[None]) -> None:
    server = web.Server(partial(_reply, handle), access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    await asyncio.wrap_future(stop)
    await runner.cleanup()


async def _reply(handle: Handler, request: web.BaseRequest) -> web.StreamResponse:
    outgoing = web.StreamResponse()
    with suppress(ConnectionError):  # The client may leave at any point.
        raw = bytearray()
        async for chunk in request.content.iter_any():
            if len(raw) <= _MAX_BATCH_BYTES:
                raw += chunk
        headers = {name.lower(): value for name, value in request.headers.items()}
        response = await handle(request.method, request.path, headers, bytes(raw))
        headers = {"content-type": response.content_type, **response.headers}
        if response.ending == "complete" and response.content_type == "application/json":
            return web.Response(status=response.status, headers=headers, body=b"".join(response.chunks))
        outgoing = web.StreamResponse(status=response.status, headers=headers)
        if response.ending != "unanswered":
            await outgoing.prepare(request)
            for chunk in response.chunks:
                await outgoing.write(chunk)
        while response.ending == "stalled" and request.transport:
            await asyncio.sleep(0.05)
        if response.ending != "complete" and request.transport:
            request.transport.close()
    return outgoing
