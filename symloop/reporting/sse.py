"""A run's events as server-sent events, the format that a browser's `EventSource` reads."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from symloop import events
from symloop.errors import SymloopError
from symloop.logs import log

CHAT_EVENTS = (
    events.RunStarted,
    events.TextDelta,
    events.PartialOutput,
    events.ReplyDiscarded,
    events.ToolStarted,
    events.Steered,
    events.HandedOff,
    events.RunFinished,
)
"""What a chat shows. The other events carry tool results, reasoning or budgets, which not every user should see."""
# Proxies close a connection that has been silent for about a minute.
PING_EVERY_S = 15
# A client that has stopped reading soon stops the run too.
_FRAMES_AHEAD = 8


async def server_sent_events(
    stream: AsyncGenerator[events.Event], *, kinds: Collection[type[events.Event]] = CHAT_EVENTS
) -> AsyncGenerator[str]:
    """The body of a `text/event-stream` response for `agent.stream(...)`. Closing it cancels the run.

    `kinds` chooses the events, and `[events.Event]` gives all. If the run fails, the last event is `run_failed`.
    """
    frames: asyncio.Queue[str | None] = asyncio.Queue(_FRAMES_AHEAD)
    reading, pinging = asyncio.create_task(_read(stream, tuple(kinds), frames)), asyncio.create_task(_ping(frames))
    try:
        while (frame := await frames.get()) is not None:
            yield frame
        if error := await reading:
            raise error
    finally:
        pinging.cancel()
        reading.cancel()  # This cancels the run, even if the server lets this task wait for nothing more.
        await asyncio.wait([reading, pinging])


async def _read(
    stream: AsyncGenerator[events.Event], kinds: tuple[type[events.Event], ...], frames: asyncio.Queue[str | None]
) -> Exception | None:
    """Queue the stream's frames, and then None. Returns an error that is a fault in the application."""
    run_id, fault = "", None
    try:
        async with aclosing(stream):
            async for event in stream:
                run_id = event.run_id
                if isinstance(event, kinds) and not isinstance(event, events.RunFailed):
                    await frames.put(_frame(event))
    except Exception as error:  # The response has begun, so its status can no longer say this.
        log("warning", "stream_failed", run_id=run_id, error=type(error).__name__)
        await frames.put(_frame(events.RunFailed(run_id, error)))
        fault = None if isinstance(error, SymloopError) else error
    await frames.put(None)
    return fault


async def _ping(frames: asyncio.Queue[str | None]) -> None:
    while True:
        await asyncio.sleep(PING_EVERY_S)
        await frames.put(": ping\n\n")


def _frame(event: events.Event) -> str:
    data = event.to_json()
    return f"event: {data['type']}\ndata: {json.dumps(data, separators=(',', ':'))}\n\n"
