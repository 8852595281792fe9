"""Where the ledger, sessions and settings are kept: in memory, in SQLite or in PostgreSQL."""

from symloop.store.audit import Report
from symloop.store.base import Store
from symloop.store.chain import LedgerEntry
from symloop.store.keys import Keys, read_public_keys
from symloop.store.memory import MemoryStore
from symloop.store.postings import HoldInfo
from symloop.store.sessions import Append, Lease, SessionInfo, SessionKey
from symloop.store.urls import open_store

__all__ = [
    "Append",
    "HoldInfo",
    "Keys",
    "Lease",
    "LedgerEntry",
    "MemoryStore",
    "Report",
    "SessionInfo",
    "SessionKey",
    "Store",
    "open_store",
    "read_public_keys",
]
