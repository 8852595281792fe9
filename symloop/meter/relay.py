"""Passing a response on to the client as it arrives, while reading from it what the call cost."""

from __future__ import annotations

import asyncio
import json
import re
import threading
from collections.abc import Callable
from typing import Any

import httpx2

from symloop.errors import ProviderError, SymloopError
from symloop.meter.upstream import Head, Upstream
from symloop.providers import error_from_response, error_from_transport
from symloop.providers.sdk import Assembler

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


Part = Head | bytes | Exception | None
"""What a client is given: the head, then the body's chunks, then None. An exception ends it at any point."""


class Delivery:
    """The way to the client. The end of a reply waits here until the call is settled, so no tool runs before that."""

    def __init__(self, put: Callable[[Part], object]) -> None:
        self._put = put
        self._lock = threading.Lock()
        self._waiting: list[Part] | None = None
        self.has_begun = False
        self.is_over = False
        """Whether the call has ended, so that a client which leaves now interrupts nothing."""

    def send(self, part: Part) -> None:
        """Pass a part on, or keep it until `close`."""
        with self._lock:
            self.has_begun = True
            (self._put if self._waiting is None else self._waiting.append)(part)

    def pause(self) -> None:
        """Keep whatever is sent from now on."""
        with self._lock:
            self._waiting = None if self.is_over else self._waiting or []

    def close(self) -> None:
        """The call has ended. Pass on what was kept, and whatever may still come."""
        with self._lock:
            self.is_over = True
            waiting, self._waiting = self._waiting or [], None
            for part in waiting:
                self._put(part)


class Relay:
    """One attempt's response. Without a `delivery` the request is the meter's own, and nobody else hears of it."""

    def __init__(
        self, assembler: Assembler | None = None, delivery: Delivery | None = None, *, hides_usage: bool = False
    ) -> None:
        self._assembler = assembler
        self._delivery = delivery or Delivery(lambda _: None)
        self._hides_usage = hides_usage
        self._loop, self._finished = asyncio.get_running_loop(), asyncio.Event()
        self._loop_thread = threading.get_ident()
        self._head: Head | None = None
        self._is_stream = self._is_finished = False
        self._unread = bytearray()
        self._failure: Exception | None = None

    async def response_to(self, request: httpx2.Request, upstream: Upstream) -> Any:
        """Send the request, and give the JSON of its whole response. Raises `ProviderError` if there is none."""
        give_up = upstream.start(request, self)
        try:
            await self._finished.wait()
        except BaseException:
            give_up()
            raise
        if self._head and self._head.status >= 300:
            raise error_from_response(self._head.status, httpx2.Headers(self._head.headers), bytes(self._unread))
        try:
            if self._failure:
                raise self._failure
            response = self._assembler.response() if self._assembler and self._is_stream else json.loads(self._unread)
        except SymloopError:
            raise
        except Exception as error:
            raise unreadable(error) from error
        if response is None:
            raise ProviderError("The stream closed before its final event.", kind="stream_closed", retryable=True)
        return response

    def head(self, head: Head) -> None:
        """The status and the headers have come."""
        self._head = head
        self._is_stream = head.is_stream
        if not self._is_stream:
            self._delivery.pause()
        self._delivery.send(head)

    def chunk(self, data: bytes) -> None:
        """More of the body has come."""
        if not self._is_finished:
            start = max(0, len(self._unread) - 3)  # The blank line that ends an event can span two chunks.
            self._unread += data
            if self._is_stream:
                data = self._read_events(start, data)
        if data:
            self._delivery.send(data)

    def end(self, error: Exception | None) -> None:
        """The body is complete, or the request has failed."""
        if self._is_stream and self._unread and not self._is_finished:
            rest = bytes(self._unread)
            if self._read_event(rest) and self._hides_usage:
                self._delivery.send(rest)
        if error and not self._is_finished:
            self._failure = error_from_transport(error)
        self._finish()
        self._delivery.send(error)

    def _read_events(self, start: int, data: bytes) -> bytes:
        """Read the events that are now complete, and return what the client should get for this chunk."""
        shown, done = [], 0
        for end in [match.end() for match in _END_OF_EVENT.finditer(self._unread, start)]:
            event, done = bytes(self._unread[done:end]), end
            if self._is_finished or self._read_event(event):
                shown.append(event)
        del self._unread[:done]
        if not self._hides_usage:
            return data
        return b"".join([*shown, self._unread] if self._is_finished else shown)

    def _read_event(self, raw: bytes) -> bool:
        """Take in one server-sent event, and say whether the client asked for it."""
        text = b"\n".join([line[5:] for line in raw.splitlines() if line.startswith(b"data:")]).strip()
        if text == b"[DONE]":
            self._finish()
        elif text and self._assembler:
            try:
                event = json.loads(text)
                if event.get("error") or event.get("type") == "error":
                    raise error_from_response(200, {}, event)
                self._assembler.feed(event)
                if event.get("type") in _LAST_EVENTS:
                    self._finish()
                return not (self._hides_usage and event.get("usage") and not event.get("choices"))
            except Exception as error:  # The client gets the rest all the same, and makes of it what it can.
                self._failure = error
                self._finish()
        return True

    def _finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._delivery.pause()
            if threading.get_ident() == self._loop_thread:
                self._finished.set()
            else:
                self._loop.call_soon_threadsafe(self._finished.set)


def unreadable(error: Exception) -> ProviderError:
    """The error for a reply that is not what its protocol says."""
    return ProviderError(f"The reply could not be read ({type(error).__name__}).", kind="malformed", retryable=True)
