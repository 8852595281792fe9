"""Where the ledger, sessions and documents are kept: in memory, in SQLite or in PostgreSQL.

`Store` (base.py) is what callers use. It passes each call to one of three parts, which are written once for every
database: ledger/, sessions/ and documents.py. They keep the rows that rows.py defines, through the transactions of one
of the backends/. signing/ signs the ledger's entries, and migrations/ brings an older database up to date.
"""

from symloop.store.base import MemoryStore, Store
from symloop.store.ledger.audit import Report
from symloop.store.ledger.receipts import BatchReceipt
from symloop.store.ledger.reconciling import Reconciliation
from symloop.store.ledger.spend import Spend
from symloop.store.rows import HoldInfo
from symloop.store.sessions.values import Append, Lease, SessionInfo, SessionKey, SessionSummary
from symloop.store.signing.chain import LedgerEntry
from symloop.store.signing.keys import Keys, read_public_keys
from symloop.store.urls import open_store

__all__ = [
    "Append",
    "BatchReceipt",
    "HoldInfo",
    "Keys",
    "Lease",
    "LedgerEntry",
    "MemoryStore",
    "Reconciliation",
    "Report",
    "SessionInfo",
    "SessionKey",
    "SessionSummary",
    "Spend",
    "Store",
    "open_store",
    "read_public_keys",
]
