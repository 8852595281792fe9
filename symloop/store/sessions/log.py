"""A session as a log of opaque records, which one writer at a time appends to under a lease."""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from functools import partial

from symloop.errors import SessionError, StoreError
from symloop.store.backends.backend import Backend, Transaction
from symloop.store.rows import TICKETS, SessionRow, session_key
from symloop.store.sessions.values import Append, Lease, SessionKey
from symloop.store.waiting import Queues


class SessionLog:
    """Opens, appends to and closes the sessions of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend, queues: Queues) -> None:
        self._backend = backend
        self._queues = queues

    async def open(
        self, key: SessionKey, *, agent: str, create: bool, known: tuple[str, int] | None, wait_s: float
    ) -> Lease:
        row_key, token = session_key(*key), os.urandom(8).hex()
        waiter, deadline = self._queues.new_waiter(), time.monotonic() + wait_s
        may_have_lease = False

        def take_lease(tx: Transaction) -> Lease | None:
            nonlocal may_have_lease
            if waiter.has_left:
                return None
            row = tx.get(row_key, SessionRow)
            if row is None and not create:
                raise SessionError(f"There is no session {key.id!r}. Check its id, its user and the store.")
            row = row or SessionRow(
                owner=key.owner, id=key.id, uid=os.urandom(12).hex(), agent=agent, created_at=tx.now, updated_at=tx.now
            )
            if row.lease_token != token and (waiter.is_behind(tx, row_key) or is_leased(tx, row)):
                waiter.join(tx, [row_key])
                return None
            start = known[1] if known and known[0] == row.uid and known[1] <= row.length else row.checkpoint
            records = tx.records(row.uid, start) if start < row.length else []
            may_have_lease = True
            tx.put(row_key, row._replace(agent=agent, lease_token=token, lease_writer=tx.writer))
            waiter.pass_tickets_on(tx)
            return Lease(key=key, uid=row.uid, start=start, records=records, token=token, row_key=row_key)

        attempt = partial(self._backend.run, take_lease, locks=[row_key], reads=[row_key, TICKETS + row_key])
        try:
            try:
                while not (lease := await attempt()):
                    if (left_s := deadline - time.monotonic()) <= 0:
                        raise SessionError(
                            f"Session {key.id!r} is still in use by another run after {wait_s:g} s. "
                            "Try again when that run ends, or use another session."
                        )
                    await waiter.wait(left_s)
                return lease
            finally:
                waiter.leave()
        except BaseException as error:
            release = partial(_release, row_key=row_key, token=token)
            if isinstance(error, asyncio.CancelledError):  # The attempt may still be running.
                with suppress(StoreError):
                    await self._backend.save(release, locks=[row_key], fallback=release, wait_out_failure=False)
            elif may_have_lease:
                self._backend.run_later(release, locks=[row_key])
            raise

    async def append(self, log: Append) -> None:
        keys = [log.lease.row_key]
        await self._backend.save(partial(write_log, log=log), locks=keys, reads=keys)

    async def close(self, lease: Lease, log: Append | None, *, drop_if_empty: bool) -> None:
        keys = [lease.row_key]
        release = partial(_release, row_key=lease.row_key, token=lease.token, drop_if_empty=drop_if_empty)

        def work(tx: Transaction) -> None:
            try:
                if log:
                    write_log(tx, log)
            finally:
                release(tx)

        try:
            await self._backend.save(work, locks=keys, reads=keys, fallback=release, wait_out_failure=False)
        finally:
            self._queues.wake(keys)

    async def read(self, key: SessionKey) -> list[bytes] | None:
        def work(tx: Transaction) -> list[bytes] | None:
            row = tx.get(session_key(*key), SessionRow)
            return None if row is None else tx.records(row.uid, 0)

        return await self._backend.run(work)


def is_leased(tx: Transaction, row: SessionRow) -> bool:
    """Whether a living process has this session's lease."""
    return bool(row.lease_token) and tx.is_alive(row.lease_writer)


def write_log(tx: Transaction, log: Append) -> None:
    """Add records to a session. Raises `SessionError`, having written nothing, if the lease is no longer good."""
    lease = log.lease
    row = tx.get(lease.row_key, SessionRow)
    if row is None or row.lease_token != lease.token:
        what = "was deleted" if row is None or row.uid != lease.uid else "is no longer held by this run"
        raise SessionError(f"Session {lease.key.id!r} {what}, so this step was not saved. Open the session again.")
    new = log.records[row.length - log.at :]
    length, checkpoint = row.length + len(new), max(row.checkpoint, log.checkpoint or 0)
    if log.at > row.length or checkpoint > length:
        raise SessionError(
            f"Session {lease.key.id!r} has {row.length} records, so records from {log.at} with "
            f"checkpoint {log.checkpoint} would leave a gap. Send the earlier ones too."
        )
    if not new and checkpoint == row.checkpoint:
        return
    summary = log.summary or row
    tx.add_records(row.uid, row.length, new)
    updated = row._replace(
        updated_at=tx.now,
        length=length,
        checkpoint=checkpoint,
        size_bytes=row.size_bytes + sum(map(len, new)),
        title=row.title or summary.title,
        cost_pico=summary.cost_pico,
        is_waiting=summary.is_waiting,
    )
    tx.put(lease.row_key, updated)


def _release(tx: Transaction, *, row_key: str, token: str, drop_if_empty: bool = False) -> None:
    row = tx.get(row_key, SessionRow)
    if row is None or row.lease_token != token:
        return
    if drop_if_empty and not row.length:
        tx.delete(row_key, SessionRow)
    else:
        tx.put(row_key, row._replace(lease_token="", lease_writer=""))
