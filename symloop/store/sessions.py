"""Sessions as logs of opaque records with one writer at a time, and small settings beside them."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from symloop.budget.pot_keys import escape
from symloop.errors import SessionError, StoreError
from symloop.store.chain import to_json
from symloop.store.engine import Engine, Transaction
from symloop.store.line import Turn, tickets_key

_SESSION_SETTINGS = ("session", "durable")
"""Its cache preference, and what its durable runs keep out of Temporal."""


class SessionKey(NamedTuple):
    owner: str
    """The user, or "" for none."""
    id: str


@dataclass(slots=True, eq=False)
class Lease:
    """The sole right to append to a session, and the records that its holder lacked."""

    key: SessionKey
    uid: str
    """New each time that the id is created."""
    start: int
    """The position of `records[0]`."""
    records: list[bytes] = field(repr=False)
    token: str = field(repr=False)
    row_key: str = field(repr=False)


class Append(NamedTuple):
    """Records for the positions from `at`. Those that are saved already are skipped, so sending again is safe."""

    lease: Lease
    at: int
    records: Sequence[bytes]
    checkpoint: int | None = None
    """The position from which later opens may start."""


class SessionInfo(NamedTuple):
    key: SessionKey
    agent: str
    created_at: float
    updated_at: float
    length: int
    uid: str


class _Session(NamedTuple):
    updated_at: float
    length: int
    checkpoint: int
    owner: str
    id: str
    uid: str
    agent: str
    created_at: float
    token: str = ""
    writer: str = ""

    @property
    def info(self) -> SessionInfo:
        key = SessionKey(self.owner, self.id)
        return SessionInfo(key, self.agent, self.created_at, self.updated_at, self.length, self.uid)


class _Setting(NamedTuple):
    text: str


class Sessions(Engine):
    async def open_session(
        self, key: SessionKey, *, agent: str, create: bool, known: tuple[str, int] | None = None, wait_s: float
    ) -> Lease:
        """Take a session's lease, waiting in line for up to `wait_s`.

        `known` is the uid and length that the caller has: if they match, only later records are read.
        """
        row_key, token = _session_key(key), os.urandom(8).hex()
        turn, loop, deadline = Turn(self._lines), asyncio.get_running_loop(), time.monotonic() + wait_s
        may_hold = False

        def work(tx: Transaction) -> Lease | None:
            nonlocal may_hold
            row = tx.get(row_key, _Session)
            if row is None and not create:
                raise SessionError(f"There is no session {key.id!r}. Check its id, its user and the store.")
            row = row or _Session(tx.now, 0, 0, *key, os.urandom(12).hex(), agent, tx.now)
            if row.token != token and (turn.is_behind(tx, row_key) or (row.token and tx.is_alive(row.writer))):
                turn.join(tx, [row_key], loop)
                return None
            start = known[1] if known and known[0] == row.uid and known[1] <= row.length else row.checkpoint
            records = tx.records(row.uid, start) if start < row.length else []
            may_hold = True
            tx.put(row_key, row._replace(agent=agent, token=token, writer=tx.writer))
            turn.hand_on(tx)
            return Lease(key, row.uid, start, records, token, row_key)

        try:
            while not (lease := await self._run(work, [row_key], [row_key, tickets_key(row_key)])):
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise SessionError(
                        f"Session {key.id!r} is still in use by another run after {wait_s:g} s. "
                        "Try again when that run ends, or use another session."
                    )
                await turn.wait(left_s)
            return lease
        except BaseException as error:
            release = partial(_release, row_key=row_key, token=token)
            if may_hold:
                self._run_later(release, [row_key])
                if isinstance(error, asyncio.CancelledError):
                    with suppress(StoreError):
                        await self._run(release, [row_key])
            raise
        finally:
            self._leave(turn)

    async def append(self, log: Append) -> None:
        await self._run(partial(write_log, log=log), [log.lease.row_key], [log.lease.row_key], "until done")

    async def close_session(self, lease: Lease, log: Append | None = None) -> None:
        """Save `log` and give up the lease. The lease is given up whatever else happens."""
        release, keys = partial(_release, row_key=lease.row_key, token=lease.token), [lease.row_key]

        def work(tx: Transaction) -> None:
            try:
                if log:
                    write_log(tx, log)
            finally:
                release(tx)

        try:
            await self._run(work, keys, keys)
        except (StoreError, asyncio.CancelledError):
            self._run_later(release, keys)
            raise
        finally:
            self._lines.wake(keys)

    async def read_session(self, key: SessionKey) -> list[bytes] | None:
        """Every record, those before the checkpoint too. It needs no lease."""

        def work(tx: Transaction) -> list[bytes] | None:
            row = tx.get(_session_key(key), _Session)
            return None if row is None else tx.records(row.uid, 0)

        return await self._run(work)

    async def list_sessions(self, owner: str | None = None, limit: int = 100, offset: int = 0) -> list[SessionInfo]:
        """One owner's sessions, or everyone's with None; the last written first."""
        prefix = "session/" if owner is None else _session_key(SessionKey(owner, ""))
        rows = await self._run(lambda tx: tx.newest(prefix, _Session, max(limit, 0), max(offset, 0)))
        return [row.info for row in rows]

    async def session_info(self, key: SessionKey) -> SessionInfo | None:
        row = await self._run(lambda tx: tx.get(_session_key(key), _Session))
        return row.info if row else None

    async def delete_session(self, key: SessionKey) -> bool:
        """Delete a session and its settings, even while it is open. Its charges stay in the ledger."""
        keys = row_key, *setting_keys = _session_key(key), *(_setting_key((kind, *key)) for kind in _SESSION_SETTINGS)

        def work(tx: Transaction) -> bool:
            if row := tx.get(row_key, _Session):
                tx.drop_records(row.uid)
                tx.put(row_key, None)
            for setting_key in setting_keys:
                tx.put(setting_key, None)
            return row is not None

        try:
            return await self._run(work, keys, keys)
        finally:
            self._lines.wake([row_key])

    async def get_documents(self, *keys: tuple[str, ...]) -> list[Any | None]:
        row_keys = [_setting_key(key) for key in keys]
        return await self._run(lambda tx: [_read_setting(tx, key) for key in row_keys], (), row_keys)

    async def update_document(self, key: tuple[str, ...], change: Callable[[Any | None], Any | None]) -> Any | None:
        """Replace a JSON document with `change(it)`, atomically; None deletes. `change` runs in any thread."""
        row_key = _setting_key(key)

        def work(tx: Transaction) -> Any | None:
            value = change(_read_setting(tx, row_key))
            tx.put(row_key, None if value is None else _Setting(to_json(value)))
            return value

        return await self._run(work, [row_key], [row_key], "unless it may have committed")


def write_log(tx: Transaction, log: Append) -> None:
    lease = log.lease
    row = tx.get(lease.row_key, _Session)
    if row is None or row.token != lease.token:
        what = "was deleted" if row is None or row.uid != lease.uid else "is no longer held by this run"
        raise SessionError(f"Session {lease.key.id!r} {what}, so this step was not saved. Open the session again.")
    new = log.records[row.length - log.at :]
    length, checkpoint = row.length + len(new), max(row.checkpoint, log.checkpoint or 0)
    if log.at > row.length or checkpoint > length:
        raise SessionError(
            f"Session {lease.key.id!r} has {row.length} records, so records from {log.at} with "
            f"checkpoint {log.checkpoint} would leave a gap. Send the earlier ones too."
        )
    if new or checkpoint != row.checkpoint:
        tx.add_records(row.uid, row.length, new)
        tx.put(lease.row_key, _Session(tx.now, length, checkpoint, *row[3:]))


def _release(tx: Transaction, row_key: str, token: str) -> None:
    row = tx.get(row_key, _Session)
    if row and row.token == token:
        tx.put(row_key, row._replace(token="", writer=""))


def _session_key(key: SessionKey) -> str:
    return f"session/{escape(key.owner)}/{escape(key.id)}"


def _setting_key(parts: tuple[str, ...]) -> str:
    return f"setting/{escape(to_json(parts))}"


def _read_setting(tx: Transaction, key: str) -> Any | None:
    row = tx.get(key, _Setting)
    return None if row is None else json.loads(row.text)
