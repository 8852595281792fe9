"""Cost, savings and misses by the hour. Each replica adds its share to the store every few seconds."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from symloop import events
from symloop.cache import Cause, Miss
from symloop.clock import Clock
from symloop.errors import StoreError
from symloop.models import Model, find_model
from symloop.server.dollars import usd_text
from symloop.store import Store

SAVE_EVERY_S = 5
Span = Literal["hour", "day"]

_SPANS = {"hour": (1, 24), "day": (24, 30)}  # The hours in a bucket, and the number of buckets.
_MISS, _MISS_COST = "miss:", "miss_cost:"


class MissTotal(NamedTuple):
    """How many calls missed the cache for one cause, and what that cost over reading it."""

    cause: Cause
    calls: int
    pico: int


class Activity:
    """The hourly totals behind the admin's charts."""

    def __init__(self, store: Store, clock: Clock, models: Iterable[Model]) -> None:
        self._store, self._clock = store, clock
        self._models = {model.name: model for model in models}  # They may have prices of their own.
        self._lock = threading.Lock()  # A sub-agent may run on another thread.
        self._unsaved: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add_call(self, call: events.CallFinished) -> None:
        """Count a model call's cost, and what caching saved on it."""
        name, counts = f"{call.provider}:{call.model}", {"calls": 1}
        if call.usage and call.charged.pico:
            counts["cost"] = call.charged.pico
            if prices := (self._models.get(name) or find_model(name)).prices:
                plain = replace(call.usage, cache_read_tokens=0, cache_write_tokens=0, cache_write_by_ttl={})
                counts["saved"] = (0 if call.purpose == "refresh" else prices.cost(plain)) - prices.cost(call.usage)
        self._add(self._hour(), counts)

    def add_miss(self, miss: Miss) -> None:
        """Count a cache miss, and what it cost, under its cause."""
        self._add(self._hour(), {_MISS + miss.cause.value: 1, _MISS_COST + miss.cause.value: miss.pico or 0})

    async def series(self, by: Span) -> list[dict[str, Any]]:
        """The last 24 hours or 30 days, in UTC, oldest first."""
        hours, count = _SPANS[by]
        buckets = await self._buckets(hours=hours, count=count)
        return [
            {
                "start": datetime.fromtimestamp(bucket * hours * 3600, UTC).isoformat(),
                "calls": counts["calls"],
                "cost_usd": usd_text(counts["cost"]),
                "saved_usd": usd_text(counts["saved"]),
                "misses": {name.removeprefix(_MISS): n for name, n in counts.items() if name.startswith(_MISS)},
            }
            for bucket, counts in buckets.items()
        ]

    async def misses(self, days: int) -> list[MissTotal]:
        """The misses of the last UTC days, today included, by cause. The cause that cost most comes first."""
        counts = sum((await self._buckets(hours=24, count=days)).values(), Counter[str]())
        totals = [MissTotal(cause, counts[_MISS + cause], counts[_MISS_COST + cause]) for cause in Cause]
        return sorted((total for total in totals if total.calls), key=lambda total: -total.pico)

    async def _buckets(self, *, hours: int, count: int) -> dict[int, Counter[str]]:
        """The counts of the last `count` spans of `hours` each, by the span's number since 1970."""
        await self.save()
        now = self._hour()
        buckets = {bucket: Counter[str]() for bucket in range(now // hours - count + 1, now // hours + 1)}
        for day in await self._store.get_documents(*map(_key, range(min(buckets) * hours // 24, now // 24 + 1))):
            for hour, counts in (day or {}).items():
                buckets.get(int(hour) // hours, Counter()).update(counts)
        return buckets

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Save in the background while the block runs, and once more at its end."""
        stop = asyncio.Event()

        async def save_until_stopped() -> None:
            while not stop.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), SAVE_EVERY_S)
                await self.save()

        task = asyncio.create_task(save_until_stopped())
        try:
            yield
        finally:
            stop.set()
            await task
            await self.save()

    async def save(self) -> None:
        """Add the unsaved counts to the store. If that fails, they are kept for the next try."""
        with self._lock:
            unsaved, self._unsaved = self._unsaved, defaultdict(Counter)
        for hour, counts in unsaved.items():
            try:
                await self._store.update_document(_key(hour // 24), partial(_added, str(hour), counts))
            except StoreError:
                self._add(hour, counts)

    def _add(self, hour: int, counts: Mapping[str, int]) -> None:
        with self._lock:
            self._unsaved[hour].update(counts)

    def _hour(self) -> int:
        return int(self._clock.now() // 3600)


def _key(day: int) -> tuple[str, ...]:
    return ("activity", str(day))


def _added(hour: str, counts: Counter[str], day: dict[str, Any] | None) -> dict[str, Any]:
    total = Counter[str]((day or {}).get(hour))
    total.update(counts)
    return {**(day or {}), hour: dict(total)}
