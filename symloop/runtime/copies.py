"""Sessions that the caller keeps in a table of its own, of which each request loads a copy.

No store makes such copies take turns. Two that ran at once would both pay, and one would save over the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from symloop.errors import SessionError
from symloop.session import Session

_running: dict[tuple[str, str | None, str], Session] = {}


def running_copy(session: Session | str, *, agent: str, user: str | None) -> Session | None:
    """The copy of a session that a run in this process is working on, if there is one."""
    user = user or (session.user if isinstance(session, Session) else None)
    return _running.get((agent, user, str(session)))


@contextmanager
def only_copy(session: Session, *, agent: str) -> Iterator[None]:
    """Be the one copy in use. If another is, waiting would not help, since this one would then be out of date."""
    key = (agent, session.user, session.id)
    if _running.setdefault(key, session) is not session:
        raise SessionError(f"Another run is changing session {session.id!r}. Load it again once that has ended.")
    try:
        yield
    finally:
        del _running[key]
