"""A run's events as server-sent events, the format that a browser's `EventSource` reads."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Collection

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


async def server_sent_events(
    stream: AsyncGenerator[events.Event], *, kinds: Collection[type[events.Event]] = CHAT_EVENTS
) -> AsyncGenerator[str]:
    """The body of a `text/event-stream` response for `agent.stream(...)`. Closing it cancels the run.

    `kinds` chooses the events, and `[events.Event]` gives all. If the run fails, the last event is `run_failed`.
    """
    wanted, run_id = tuple(kinds), ""
    upcoming = asyncio.ensure_future(anext(stream, None))
    try:
        while True:
            if not (await asyncio.wait([upcoming], timeout=PING_EVERY_S))[0]:
                yield ": ping\n\n"
                continue
            if (event := upcoming.result()) is None:
                return
            run_id = event.run_id
            if isinstance(event, wanted) and not isinstance(event, events.RunFailed):
                yield _frame(event)
            upcoming = asyncio.ensure_future(anext(stream, None))
    except Exception as error:  # The response has begun, so its status can no longer say this.
        yield _frame(events.RunFailed(run_id, error))
        if not isinstance(error, SymloopError):
            raise
        log("warning", "stream_failed", run_id=run_id, error=type(error).__name__)
    finally:
        # Cancelling the read closes the stream too, and does so even if this task is not allowed to wait for it.
        await (asyncio.wait([upcoming]) if upcoming.cancel() else stream.aclose())


def _frame(event: events.Event) -> str:
    data = event.to_json()
    return f"event: {data['type']}\ndata: {json.dumps(data, separators=(',', ':'))}\n\n"
