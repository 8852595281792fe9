"""Small JSON documents that other parts of symloop keep in the store, such as preferences and what was learned.

A document's key is a tuple of texts. Its start says whom the document belongs to: one whose key starts with
`("session", user or "", session_id)` is deleted with that session, and one that starts with `("user", user)` with that
user.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from symloop.store.backends.backend import Backend, Transaction
from symloop.store.rows import DOCUMENT, DocumentRow, path_key, to_json

DocumentKey = tuple[str, ...]

_DELETED_PER_COMMIT = 500


class Documents:
    """The documents of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def get(self, keys: tuple[DocumentKey, ...]) -> list[Any | None]:
        row_keys = [path_key(DOCUMENT, key) for key in keys]
        return await self._backend.run(lambda tx: [_read(tx, key) for key in row_keys], reads=row_keys)

    async def update(self, key: DocumentKey, change: Callable[[Any | None], Any | None]) -> Any | None:
        row_key = path_key(DOCUMENT, key)

        def work(tx: Transaction) -> Any | None:
            value = change(_read(tx, row_key))
            _write(tx, row_key, _row(key, value))
            return value

        return await self._backend.run(work, locks=[row_key], reads=[row_key], repeatable=False)

    async def put(self, documents: Mapping[DocumentKey, Any | None]) -> None:
        rows = {path_key(DOCUMENT, key): _row(key, value) for key, value in documents.items()}

        def work(tx: Transaction) -> None:
            for row_key, row in rows.items():
                _write(tx, row_key, row)

        await self._backend.run(work, locks=list(rows))

    async def page(self, prefix: DocumentKey, after: DocumentKey | None, limit: int) -> list[tuple[DocumentKey, Any]]:
        def work(tx: Transaction) -> list[DocumentRow]:
            rows = tx.scan(path_key(DOCUMENT, prefix), DocumentRow, after=path_key(DOCUMENT, after) if after else "")
            return [row for _, row in islice(rows, limit)]

        return [(tuple(row.key), json.loads(row.json)) for row in await self._backend.run(work)]

    async def delete_all(self, prefix: DocumentKey) -> None:
        def work(tx: Transaction) -> int:
            return delete_documents(tx, prefix, limit=_DELETED_PER_COMMIT)

        while await self._backend.run(work, locks=[path_key(DOCUMENT, prefix)]) == _DELETED_PER_COMMIT:
            pass


def delete_documents(tx: Transaction, prefix: DocumentKey, limit: int | None = None) -> int:
    """Delete the documents whose keys start with `prefix`, and return how many there were."""
    row_keys = [key for key, _ in islice(tx.scan(path_key(DOCUMENT, prefix), DocumentRow), limit)]
    for key in row_keys:
        tx.delete(key, DocumentRow)
    return len(row_keys)


def _read(tx: Transaction, row_key: str) -> Any | None:
    row = tx.get(row_key, DocumentRow)
    return None if row is None else json.loads(row.json)


def _row(key: DocumentKey, value: Any | None) -> DocumentRow | None:
    return None if value is None else DocumentRow(key=key, json=to_json(value))


def _write(tx: Transaction, row_key: str, row: DocumentRow | None) -> None:
    if row is None:
        tx.delete(row_key, DocumentRow)
    else:
        tx.put(row_key, row)
