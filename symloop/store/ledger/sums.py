"""Sums by key in bounded memory: a ledger can have a pot for each of millions of runs."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import add, itemgetter

KEYS_IN_MEMORY = 20_000


class SpillingSums:
    """Lists of integers added up by key. Those that do not fit in memory go to a temporary file."""

    def __init__(self) -> None:
        self._sums: dict[str, Sequence[int]] = {}
        self._spilled = sqlite3.connect("")  # A private database that moves to a temporary file when it is large.
        self._spilled.execute("CREATE TABLE parts (key TEXT, counts TEXT)")

    def add(self, key: str, counts: Sequence[int]) -> None:
        """Add to the sums of a key."""
        if earlier := self._sums.pop(key, None):
            counts = list(map(add, earlier, counts))
        if any(counts):
            self._sums[key] = counts
            if len(self._sums) >= KEYS_IN_MEMORY:
                self._spill()

    def leftovers(self) -> Iterator[str]:
        """The keys whose sums are not zero."""
        self._spill()
        for key, parts in groupby(self._spilled.execute("SELECT key, counts FROM parts ORDER BY key"), itemgetter(0)):
            if any(map(sum, zip(*(json.loads(counts) for _, counts in parts), strict=False))):
                yield key

    def close(self) -> None:
        """Remove the temporary file."""
        self._spilled.close()

    def _spill(self) -> None:
        parts = ((key, json.dumps(counts)) for key, counts in self._sums.items())
        self._spilled.executemany("INSERT INTO parts VALUES (?, ?)", parts)
        self._sums.clear()
