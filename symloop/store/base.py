"""The store as callers see it. Each method passes the call to the part of the store that does the work."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Any

from symloop.budget import Balance, Budget, Hold, HoldRequest, Limit, Pot, Settlement
from symloop.budget.pot_keys import escape
from symloop.budget.pots import Per, Period
from symloop.errors import ConfigError
from symloop.money import Amount, Dollars
from symloop.store.backends.backend import LAST_POSITION, Backend
from symloop.store.backends.memory import MemoryBackend
from symloop.store.documents import DocumentKey, Documents
from symloop.store.ledger import entries
from symloop.store.ledger.audit import Report
from symloop.store.ledger.balances import balance_of, list_balances
from symloop.store.ledger.holds import Holds
from symloop.store.ledger.limits import Limits
from symloop.store.ledger.receipts import BatchReceipt, Receipts
from symloop.store.ledger.reconciling import Reconciler, Reconciliation
from symloop.store.ledger.recovery import Recovery
from symloop.store.ledger.spend import Day, Spend, SpendTotals
from symloop.store.rows import HoldInfo
from symloop.store.sessions.catalog import Order, SessionCatalog
from symloop.store.sessions.log import SessionLog
from symloop.store.sessions.values import Append, Lease, SessionInfo, SessionKey
from symloop.store.signing.chain import LedgerEntry
from symloop.store.waiting import Queues

MEMORY_SESSION_BYTES = 128 * 2**20


class Store:
    """A ledger, sessions and documents in one database. Any thread and any event loop may use it.

    Get one from `open_store`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.durable = backend.durable
        """Whether what is stored outlives the process."""
        self.where = backend.where
        """The database, in words that hold no password."""
        self._queues = Queues(backend)
        self._limits = Limits(backend)
        self._recovery = Recovery(backend, self._queues)
        self._spend = SpendTotals(backend)
        self._holds = Holds(
            backend, queues=self._queues, limits=self._limits, recovery=self._recovery, spend=self._spend
        )
        self._receipts = Receipts(backend)
        self._reconciler = Reconciler(backend, self._spend)
        self._session_log = SessionLog(backend, self._queues)
        self._catalog = SessionCatalog(backend, self._queues)
        self._documents = Documents(backend)

    # Paying for a call

    async def reserve(self, request: HoldRequest, log: Append | None = None, *, log_if_refused: bool = True) -> Hold:
        """Hold the worst case in every pot, waiting in turn if only other holds are in the way.

        Raises `Exhausted` if it can never fit. `log` is saved first, whether or not the hold is granted, unless
        `log_if_refused` is false: then it is saved only together with the hold.
        """
        return await self._holds.reserve(request, log, log_if_refused=log_if_refused)

    async def settle(self, hold: Hold, settlement: Settlement, log: Append | None = None) -> tuple[Balance, ...]:
        """End a hold and save `log`, together, and return the balances of the hold's pots.

        It waits out an outage or a full disk. If the caller is cancelled, the write goes on in the background, and a
        task that was already being cancelled may get no balances. A failure of the log does not lose the charge.
        """
        return await self._holds.settle(hold, settlement, log)

    async def attach_receipt(
        self, key: tuple[str, ...], holds: Sequence[Hold], receipt: Any, *, expires_in_s: float
    ) -> None:
        """Keep holds open even if this process dies, with the JSON that another needs to collect their results.

        Attaching to the same key again replaces the JSON and the expiry, and adds the holds. Those that are still
        open at the expiry become uncertain charges.
        """
        await self._receipts.attach(key, holds, receipt, expires_in_s=expires_in_s)

    async def adopt_receipts(self, prefix: tuple[str, ...]) -> list[BatchReceipt]:
        """Take over the receipts whose keys start with `prefix`, apart from those of other living processes."""
        return await self._receipts.adopt(prefix)

    async def drop_receipt(self, key: tuple[str, ...]) -> None:
        """Forget a receipt. Any of its holds that is still open becomes an ordinary hold of this process."""
        await self._receipts.drop(key)

    def forget_with(self, owner: object, *, run: str | None = None, session: str | None = None) -> None:
        """Let the memory store drop a run's or a session's pots once `owner` is garbage collected."""
        for per, scope_id in (("run", run), ("session", session)):
            if scope_id is not None:
                self.backend.forget_with(owner, f"{per}={escape(scope_id)}")

    # Named limits

    async def declare(self, budget: Budget) -> None:
        """Store a named budget's limit now, or lower it if the code has. Otherwise its first call does that."""
        await self._limits.declare(budget)

    async def set_limit(
        self,
        name: str,
        *,
        user: str | None = None,
        usd: Dollars | EllipsisType | None = ...,
        tokens: int | EllipsisType | None = ...,
        per: Per | EllipsisType | None = ...,
        period: Period | EllipsisType | None = ...,
    ) -> Limit:
        """Create or change a named limit, or one user's. What is left out stays as it is, and None removes it."""
        return await self._limits.set(name, user=user, usd=usd, tokens=tokens, per=per, period=period)

    async def top_up(
        self, name: str, *, user: str | None = None, usd: Dollars | None = None, tokens: int | None = None
    ) -> Limit:
        """Raise a named limit, or one user's, by this much. A periodic limit stays raised in later periods."""
        return await self._limits.top_up(name, user=user, usd=usd, tokens=tokens)

    async def remove_limit(self, name: str, *, user: str) -> bool:
        """Remove a user's own limit, so that the one for everyone applies again. False if there was none."""
        return await self._limits.remove(name, user=user)

    async def limits(self, name: str | None = None) -> list[Limit]:
        """Named limits, each followed by those of single users."""
        return await self._limits.stored(name)

    # Reading and correcting the ledger

    async def balances(
        self,
        *,
        name: str | None = None,
        user: str | None = None,
        past: bool = False,
        after: str = "",
        limit: int | None = 100,
    ) -> list[Balance]:
        """Pots in the order of their keys, from the one `after`. `past` adds the days and months that are over."""
        await self._recovery.run()
        return await self.backend.run(partial(list_balances, name=name, user=user, past=past, after=after, limit=limit))

    async def balances_of(self, pots: Sequence[Pot]) -> tuple[Balance, ...]:
        """The balances that a call on these pots would be judged by now."""
        await self._recovery.run()
        return await self.backend.run(lambda tx: tuple(balance_of(tx, pot) for pot in pots))

    async def holds(self, *, uncertain: bool = False, after: str = "", limit: int | None = 100) -> list[HoldInfo]:
        """The open holds, or the uncertain ones, from the id `after`."""
        await self._recovery.run()
        return await self.backend.run(partial(entries.list_holds, uncertain=uncertain, after=after, limit=limit))

    async def spend(
        self, by: str = "model", *, since: Day = None, until: Day = None, user: str | None = None
    ) -> list[Spend]:
        """What was spent by "model", "agent", "user", "session", "day" or a tag's name, the dearest first.

        `since` and `until` are UTC days, both included, and `user` keeps one user's calls. Days come in their order.
        """
        await self._recovery.run()
        return await self._spend.report(by, since=since, until=until, user=user)

    async def tag_names(self) -> list[str]:
        """The names of the tags that calls have had."""
        return await self._spend.tag_names()

    async def reconcile(self, hold_id: str, *, usd: Dollars | None = None, tokens: int | None = None) -> Amount:
        """Settle an uncertain hold at what the provider billed. A unit that is left out stays as it was charged."""
        await self._recovery.run()
        return await self._reconciler.one(hold_id, usd=usd, tokens=tokens)

    async def reconcile_all(
        self, *, usd: Dollars, since: Day = None, until: Day = None, model: str | None = None, dry_run: bool = False
    ) -> Reconciliation:
        """Settle the uncertain charges of some UTC days and a model, so that the ledger agrees with an invoice.

        `usd` is the invoice's whole figure for those days and that model. What settled calls do not explain is shared
        among the uncertain charges, in proportion to their size. `model` may be "anthropic:" for all of one provider.
        """
        await self._recovery.run()
        return await self._reconciler.together(usd=usd, since=since, until=until, model=model, dry_run=dry_run)

    async def entries(
        self, *, after: int = 0, before: int = LAST_POSITION, limit: int = 100, newest_first: bool = False
    ) -> list[LedgerEntry]:
        """A page of the entries between two positions."""
        return await self.backend.run(
            lambda tx: tx.entries(after=after, before=before, limit=max(limit, 0), newest_first=newest_first)
        )

    def export(self) -> AsyncIterator[LedgerEntry]:
        """Every entry, oldest first, in bounded memory."""
        return entries.export(self.backend)

    async def verify(self, *, keys: Iterable[str] | None = None, head: str | None = None) -> Report:
        """Check every entry and recompute every balance. It adds no entry.

        `keys` are the public keys to trust, in place of this host's. `head` comes from an earlier report.
        """
        return await asyncio.to_thread(entries.verify, self.backend, keys=keys, head=head)

    async def rotate_key(self) -> str:
        """Sign with a new key from now on, and return its public key."""
        return await self.backend.rotate_key()

    # Sessions

    async def open_session(
        self, key: SessionKey, *, agent: str, create: bool, known: tuple[str, int] | None = None, wait_s: float
    ) -> Lease:
        """Take a session's lease, waiting in turn for up to `wait_s`.

        `known` is the uid and length that the caller has: if they match, only later records are read.
        """
        return await self._session_log.open(key, agent=agent, create=create, known=known, wait_s=wait_s)

    async def append(self, log: Append) -> None:
        """Save records. Like `settle`, it waits out an outage, and goes on in the background if it is cancelled."""
        await self._session_log.append(log)

    async def close_session(self, lease: Lease, log: Append | None = None, *, drop_if_empty: bool = False) -> None:
        """Save `log` and give up the lease, whatever else happens. `drop_if_empty` deletes a session with no record.

        In an outage it raises `StoreError`, and both are done in the background when the database is back.
        """
        await self._session_log.close(lease, log, drop_if_empty=drop_if_empty)

    async def read_session(self, key: SessionKey) -> list[bytes] | None:
        """Every record, those before the checkpoint too. It needs no lease."""
        return await self._session_log.read(key)

    async def session_info(self, key: SessionKey) -> SessionInfo | None:
        """What a list shows of one session, or None if there is no such session."""
        return await self._catalog.info(key)

    async def list_sessions(self, owner: str | None = None, limit: int = 100, offset: int = 0) -> list[SessionInfo]:
        """One owner's sessions, or everyone's with None; the last written first."""
        return await self._catalog.newest(owner, limit=limit, offset=offset)

    async def find_sessions(
        self,
        owner: str | None = None,
        *,
        text: str = "",
        order: Order = "updated",
        waiting_only: bool = False,
        limit: int = 100,
        offset: int = 0,
    ) -> tuple[list[SessionInfo], int]:
        """A page of the sessions whose id or title has each word of `text`, in any case, and how many there are."""
        return await self._catalog.find(
            owner, text=text, order=order, waiting_only=waiting_only, limit=limit, offset=offset
        )

    async def stored_bytes(self, owner: str) -> int:
        """The size of a user's sessions and documents, for a quota."""
        return await self._catalog.stored_bytes(owner)

    async def delete_session(self, key: SessionKey) -> bool:
        """Delete a session and its documents, even while it is open. Its charges stay in the ledger."""
        return await self._catalog.delete(key)

    async def delete_sessions(self, *, older_than_s: float | None = None, owner: str | None = None) -> int:
        """Delete the sessions last written over so long ago, or one owner's, or those that are both, and count them.

        With `older_than_s`, a session that is in use is spared.
        """
        return await self._catalog.delete_many(owner=owner, older_than_s=older_than_s)

    async def delete_user(self, user: str) -> int:
        """Delete all of a user's sessions and documents, and count the sessions. Their charges and limits stay."""
        if not user:
            raise ConfigError("Give the id of the user to delete.")
        deleted = await self._catalog.delete_many(owner=user, older_than_s=None)
        await self._documents.delete_all(("session", user))
        await self.delete_documents(("user", user))
        return deleted

    # Documents

    async def get_documents(self, *keys: DocumentKey) -> list[Any | None]:
        """The JSON documents with these keys, and None for each that is missing."""
        return await self._documents.get(keys)

    async def update_document(self, key: DocumentKey, change: Callable[[Any | None], Any | None]) -> Any | None:
        """Replace a JSON document with `change(it)`, atomically; None deletes. `change` runs in any thread.

        A key that starts with `("session", user or "", id)` or `("user", user)` is deleted with that session or user.
        """
        return await self._documents.update(key, change)

    async def put_documents(self, documents: Mapping[DocumentKey, Any | None]) -> None:
        """Write several documents together, whatever they were before. None deletes one."""
        await self._documents.put(documents)

    async def list_documents(
        self, prefix: DocumentKey, *, after: DocumentKey | None = None, limit: int = 100
    ) -> list[tuple[DocumentKey, Any]]:
        """A page of the documents whose keys start with `prefix`, each with its key, from the key `after`."""
        return await self._documents.page(prefix, after, limit)

    async def delete_documents(self, prefix: DocumentKey) -> None:
        """Delete the documents whose keys start with `prefix`."""
        await self._documents.delete_all(prefix)
        await self.backend.erase_deleted()

    # The database

    async def ping(self) -> None:
        """Raise `StoreError` unless the store answers."""
        await self.backend.run(lambda tx: tx.get("", HoldInfo))

    async def close(self) -> None:
        """Finish what is queued and let go of threads and connections. Using the store again opens it again.

        If the database is down, this waits only a few seconds.
        """
        self._limits.declared.clear()
        await self.backend.close()


class MemoryStore(Store):
    """A store of its own that writes no file.

    When its sessions pass `max_session_bytes`, it drops those that were written longest ago, and logs a warning.
    """

    def __init__(self, *, max_session_bytes: int = MEMORY_SESSION_BYTES) -> None:
        self._memory = MemoryBackend()
        self._max_session_bytes = max_session_bytes
        super().__init__(self._memory)

    async def close_session(self, lease: Lease, log: Append | None = None, *, drop_if_empty: bool = False) -> None:
        if self._memory.session_bytes > self._max_session_bytes:
            # While this session is still leased, so that it is spared. Freeing a tenth more keeps this rare.
            self._catalog.evict(is_enough=lambda: self._memory.session_bytes <= self._max_session_bytes * 0.9)
        await super().close_session(lease, log, drop_if_empty=drop_if_empty)
