"""What callers pass to the store about a session, and get back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symloop.messages import Text
from symloop.session import Session

TITLE_LENGTH = 100


class SessionKey(NamedTuple):
    """Names a session. Two users can each have a session with the same id."""

    owner: str
    """The user, or "" for none."""
    id: str


@dataclass(slots=True, eq=False, kw_only=True)
class Lease:
    """The sole right to append to a session, and the records that the caller did not have yet."""

    key: SessionKey
    uid: str
    """New each time that the id is created."""
    start: int
    """The position of `records[0]`."""
    records: list[bytes] = field(repr=False)
    token: str = field(repr=False)
    row_key: str = field(repr=False)


class SessionSummary(NamedTuple):
    """What a list of sessions shows of each, so that listing them reads no records."""

    title: str
    """The start of the first prompt. A session keeps the first title that it is given."""
    cost_pico: int | None
    is_waiting: bool
    """Whether a tool call waits for approval."""

    @classmethod
    def of(cls, session: Session) -> SessionSummary:
        """The summary of a session as it is now."""
        blocks = session.messages[0].blocks if session.messages else ()
        start = next((block.text[: 2 * TITLE_LENGTH] for block in blocks if isinstance(block, Text)), "")
        title = " ".join(start.split())[:TITLE_LENGTH]
        return cls(title=title, cost_pico=session.pico, is_waiting=bool(session.approvals))


class Append(NamedTuple):
    """Records for the positions from `at`. Those that are saved already are skipped, so sending again is safe."""

    lease: Lease
    at: int
    records: Sequence[bytes]
    checkpoint: int | None = None
    """The position from which later opens may start."""
    summary: SessionSummary | None = None
    """The session after these records. With None the stored summary stays."""


class SessionInfo(NamedTuple):
    """A stored session, as a list shows it."""

    key: SessionKey
    agent: str
    created_at: float
    updated_at: float
    length: int
    """The number of its records."""
    uid: str
    size_bytes: int = 0
    title: str = ""
    cost_pico: int | None = 0
    is_waiting: bool = False
