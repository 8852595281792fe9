"""Reading a whole log: the transcript behind its compactions, and the points at which it can be forked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from symloop.errors import SessionError
from symloop.messages import Message
from symloop.session.records import Compaction, Record
from symloop.session.state import Session


def transcript(log: Sequence[Record]) -> list[Message]:
    """Every message that was exchanged, those that summaries replaced included."""
    messages: list[Message] = []
    for _ in _replay(log, messages):
        pass
    return messages


def fork_position(log: Sequence[Record], at: int | None) -> int:
    """How many records make up the first `at` messages of the transcript; with None, all up to any open calls."""
    messages: list[Message] = []
    closed = {0: 0}
    for position, session in enumerate(_replay(log, messages), 1):
        closed.pop(len(messages) + 1, None)  # A withdrawn prompt is no point to return to.
        if not session.open_calls:
            closed.setdefault(len(messages), position)
    if at is None:
        return closed[max(closed)]
    if at not in closed:
        raise SessionError(
            f"Cannot fork at {at!r}: choose a number of messages from 0 to {len(messages)} "
            "that does not part tool calls from their results."
        )
    return closed[at]


def _replay(log: Sequence[Record], messages: list[Message]) -> Iterator[Session]:
    """Apply the records one by one, keeping `messages` in step."""
    session = Session("replay")
    for record in log:
        before = len(session.messages)
        session.append(record)
        if isinstance(record, Compaction):
            messages += () if messages else record.messages  # A session with no store keeps nothing earlier.
        elif len(session.messages) < before:
            messages.pop()
        else:
            messages += session.messages[before:]
        yield session
