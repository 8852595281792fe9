"""A provider's response on its way to the gateway's user."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable

from starlette.types import Message, Receive, Send

from symloop.logs import log
from symloop.meter.relay import Part
from symloop.meter.upstream import Head
from symloop.server import limits
from symloop.server.gateway.upstreams import CONNECTION_HEADERS
from symloop.server.problems import Problem

_WITHHELD_HEADERS = re.compile(
    CONNECTION_HEADERS + rb"|date|server|alt-svc|set-cookie|cache-control|access-control-.*|strict-transport-security"
    rb"|openai-(organization|project)|anthropic-(organization|workspace)-id"
)
# These are about the operator's key or account, and may quote them.
_ACCOUNT_STATUSES = (401, 402, 403)


class RelayedResponse:
    """Sends the parts as they come. `leave` is called at the end, or as soon as the user has gone."""

    def __init__(self, parts: asyncio.Queue[Part], leave: Callable[[], object]) -> None:
        self._parts, self._leave = parts, leave

    async def send(self, receive: Receive, send: Send) -> None:
        """Send it through ASGI. Raises `Problem` if there is no response that the user may see."""
        watch = asyncio.create_task(self._watch(receive))
        try:
            await self._relay(send)
        except TimeoutError:
            log("info", "client_stalled")
        finally:
            watch.cancel()
            self._leave()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._parts.put_nowait(ConnectionError("The client has gone."))

    async def _relay(self, send: Send) -> None:
        head = _checked(await self._parts.get())
        headers = [(name.lower(), value) for name, value in head.headers]
        headers = [(name, value) for name, value in headers if not _WITHHELD_HEADERS.fullmatch(name)]
        data, part = await self._next_bytes(waits=False)
        if isinstance(part, Exception) and not head.is_stream:
            _checked(part)
        headers.append((b"content-length", b"%d" % len(data)) if part is None else (b"x-accel-buffering", b"no"))
        await _send_soon(send, {"type": "http.response.start", "status": head.status, "headers": headers})
        while True:
            await _send_soon(send, {"type": "http.response.body", "body": data, "more_body": part is not None})
            if not isinstance(part, bytes):
                return  # After an error the body is left unfinished, so the user sees the break as we did.
            data, part = await self._next_bytes(waits=True)

    async def _next_bytes(self, *, waits: bool) -> tuple[bytes, Part]:
        """All the chunks that are ready, and the last part taken, which is bytes unless the body has ended."""
        chunks: list[bytes] = []
        while (waits and not chunks) or not self._parts.empty():
            if not isinstance(part := await self._parts.get(), bytes):
                return b"".join(chunks), part
            chunks.append(part)
        return b"".join(chunks), b""


def _checked(part: Part) -> Head:
    """The head of a response that the user may see, or else the error that takes its place."""
    if not isinstance(part, Head):
        raise Problem(502, f"The provider did not answer ({type(part).__name__}).", retry=True)
    if not part.is_ours and (part.status in _ACCOUNT_STATUSES or 300 <= part.status < 400):
        log("warning", "provider_failed", status=part.status)
        raise Problem(502, f"The provider did not accept this server's account (HTTP {part.status}). Tell the admin.")
    return part


async def _send_soon(send: Send, message: Message) -> None:
    async with asyncio.timeout(limits.STALLED_CLIENT_S):
        await send(message)
