"""Being a session's only writer, and saving what is added to it."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from symloop.conversation.live import exclusively, key_of, live
from symloop.errors import StoreError
from symloop.messages import json_bytes
from symloop.session import Compaction, Session, decode, encode
from symloop.store import Append, Lease, SessionSummary, Store

T = TypeVar("T")

SAVE_WITHIN_S = 0.01
MAX_UNCUT_CHARS = 16_000_000
"""How much of the tool output that was cut for the model a stored session also keeps in memory."""


class Journal:
    """Knows which of a session's records the store still lacks. It is the `Outbox` of the session's paid calls."""

    def __init__(self, session: Session, store: Store, lease: Lease | None) -> None:
        self.session = session
        self._live = live(session)
        self._store = store
        self._lease = lease
        self._saving = asyncio.Lock()
        self._length_at_start = session.length
        self._was_taken_back = False
        self._timer: asyncio.TimerHandle | None = None
        self._late_save: asyncio.Task[None] | None = None
        self.is_provisional = False
        """Set this, and what is added is taken back at the end, unless something has been saved by then."""

    @property
    def uid(self) -> str:
        """Names the session for good. A deleted session's id can be used again, but this cannot."""
        session = self.session  # Outside a store, two users can have sessions with one id.
        return session.ledger_id or hashlib.sha256(json_bytes([session.user, session.id])).hexdigest()[:24]

    async def save(self) -> None:
        """Save what has been added, in a transaction of its own."""
        self.is_provisional = False
        if self._lease:
            async with self._saving:  # Results that finish during a write share the next one.
                await self.save_with(self._append)

    def save_soon(self) -> None:
        """Save with the next write, which costs no transaction of its own, unless that is slow in coming."""
        if self._lease and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SAVE_WITHIN_S, self._save_late)

    async def save_with(self, write: Callable[[Append | None], Awaitable[T]]) -> T:
        """Save what has been added as a part of another write to the store."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        unsaved = self._unsaved()
        written = await write(unsaved)
        self.is_provisional = False
        if unsaved:
            self._live.saved_records = max(self._live.saved_records, unsaved.at + len(unsaved.records))
            _free_uncut_output(self.session)
        return written

    def take_back_if_provisional(self) -> bool:
        """Make the session as it was when it was opened, if nothing has been saved. Returns whether that was so."""
        if self.is_provisional:
            session, self.is_provisional, self._was_taken_back = self.session, False, True
            if session.length > self._length_at_start:
                kept = session.log[: self._length_at_start - session.start]
                session.reset(session.start)
                session.extend(kept)
                self._live.encoded = self._live.planner = None
        return self._was_taken_back

    async def close(self) -> None:
        """Save the rest and give up the lease, which happens even if the rest cannot be encoded."""
        self.take_back_if_provisional()
        if lease := self._lease:
            try:
                if self._late_save:
                    await self._late_save
                await self.save_with(partial(self._release, lease))
            finally:
                if self._lease:
                    await self._release(lease, None)

    def _save_late(self) -> None:
        async def save() -> None:
            with suppress(StoreError):  # The next write tries again, and has a caller to tell.
                await self.save()

        self._late_save = asyncio.create_task(save())

    async def _release(self, lease: Lease, unsaved: Append | None) -> None:
        self._lease = None
        if self._was_taken_back and not self.session.length:
            self._live.uid, self.session.may_be_new = None, True
        await self._store.close_session(lease, unsaved, drop_if_empty=self._was_taken_back)

    async def _append(self, unsaved: Append | None) -> None:
        if unsaved:
            await self._store.append(unsaved)

    def _unsaved(self) -> Append | None:
        session, saved = self.session, self._live.saved_records
        if self._lease is None or saved == session.length:
            return None
        records = session.log[saved - session.start :]
        checkpoints = [saved + index for index, record in enumerate(records) if isinstance(record, Compaction)]
        return Append(
            self._lease,
            at=saved,
            records=[encode(record) for record in records],
            checkpoint=max(checkpoints, default=None),
            summary=SessionSummary.of(session),
        )


@asynccontextmanager
async def writing(session: Session, store: Store, *, agent: str, create: bool, wait_s: float) -> AsyncIterator[Journal]:
    """Be the session's only writer, in any process, with all that others have added loaded. Leaving saves the rest."""
    state = live(session)
    async with exclusively(session, wait_s):
        if not session.stored:
            yield Journal(session, store, None)
            return
        # After a failed save the object is ahead of the store. The store is right, so the session is loaded anew.
        known = (state.uid, state.saved_records) if state.uid and state.saved_records == session.length else None
        lease = await store.open_session(key_of(session), agent=agent, create=create, known=known, wait_s=wait_s)
        try:
            _catch_up(session, lease, is_continuation=known == (lease.uid, lease.start))
        except BaseException:
            await store.close_session(lease)
            raise
        journal = Journal(session, store, lease)
        try:
            yield journal
        finally:
            await journal.close()


def _catch_up(session: Session, lease: Lease, *, is_continuation: bool) -> None:
    state = live(session)
    if lease.records or not is_continuation:
        state.encoded = state.planner = state.uid = None
    if not is_continuation:
        session.reset(lease.start)
    session.extend(map(decode, lease.records))
    state.uid, state.saved_records, session.may_be_new = lease.uid, session.length, False
    session.ledger_id = lease.uid
    _free_uncut_output(session)


def _free_uncut_output(session: Session) -> None:
    if session.uncut_chars > MAX_UNCUT_CHARS:  # Freeing half of it keeps this rare.
        session.drop_uncut_output(keep_chars=MAX_UNCUT_CHARS // 2, before=live(session).saved_records)
