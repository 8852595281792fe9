"""A run as an HTTP response, which lasts only as long as its client stays."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from symloop.messages import json_bytes
from symloop.server import limits
from symloop.server.client_request import ClientReply
from symloop.server.problems import Problem
from symloop.server.protocols import Protocol
from symloop.server.reply_builder import OnText

HEARTBEAT_S = 10.0
"""Proxies drop a stream that is silent while a tool runs."""


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A response with a JSON body."""
    return Response(json_bytes(body), status, headers, "application/json")


async def while_connected(work: asyncio.Task[ClientReply], receive: Receive) -> ClientReply:
    """Wait for the reply. If the client leaves first, cancel the run and wait until its holds are settled."""

    async def client_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watch = asyncio.create_task(client_leaves())
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watch.cancel()
        if not work.cancelling() and work.cancel():
            await asyncio.wait([work])
    if work.cancelled() or not work.done():
        raise Problem(503, "The request was stopped before its end.")
    return work.result()


class EventStream(Response):
    """A reply as server-sent events. Headers go out with the first event, so an early error has its own status."""

    def __init__(
        self, protocol: Protocol[Any], start: Callable[[OnText], asyncio.Task[ClientReply]], headers: dict[str, str]
    ) -> None:
        self.status_code = 200
        self.init_headers({**headers, "content-type": "text/event-stream", "x-accel-buffering": "no"})
        self.background = None
        self._protocol, self._start = protocol, start
        self._is_open = self._is_stalled = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        protocol = self._protocol
        self._work = work = self._start(lambda text: self._write(protocol.text_event(text)))
        heartbeat = asyncio.create_task(self._send_heartbeats())
        try:
            ending = protocol.last_events(await while_connected(work, receive))
        except Problem as problem:
            if not self._is_open:
                raise
            ending = protocol.error_event(problem)
        finally:
            heartbeat.cancel()
        await self._write(ending, is_last=True)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            await self._write(b": waiting\n\n")

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        if self._is_stalled:
            return
        try:
            async with asyncio.timeout(limits.STALLED_CLIENT_S):
                if not self._is_open:
                    self._is_open = True
                    await self._send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                    data = self._protocol.first_event() + data
                await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        except TimeoutError:
            # The client has stopped reading. Its run must not keep the session, and returning drops the connection.
            self._is_stalled = True
            if not self._work.cancelling():
                self._work.cancel()
