"""The queue behind every batch. It has no task of its own: each request to the simulator first runs what is due."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import json
import random
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from symloop.errors import ConfigError
from symloop.simulator.wire import Json, Response

EXPIRES_AFTER_S = 86_400


@dataclass(frozen=True, kw_only=True)
class Tiers:
    """How the cheaper tiers behave."""

    hit_rate: float = 1.0
    """The chance that a request in a batch reads an entry that is there."""
    batch_s: float = 0.0
    """How long a batch takes. Its requests run one by one in that time, in no order. After a day, the rest expire."""
    background_s: float = 0.0
    """How long a response in a background window takes."""
    cancel_s: float = 0.0
    """How long a batch takes to end once it is cancelled."""
    failure_rate: float = 0.0
    """The chance that a queued request fails, unbilled."""
    flex_refusal_rate: float = 0.0
    """The chance that a flex request gets a 429 for lack of capacity."""
    max_queued: int | None = None
    """How many requests may wait in batches at once."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 1 if name.endswith("_rate") else float("inf")
            if value is not None and not 0 <= value <= most:
                raise ConfigError(f"{name}={value!r} must be {'from 0 to 1' if most == 1 else 'at least 0'}.")


class Queued(NamedTuple):
    """How a request that has waited in a queue is served."""

    tier: str
    surcharge: str
    at: float
    miss_rate: float


class Outcome(NamedTuple):
    """What became of one request. Only one that was answered has a status and a body."""

    kind: Literal["answered", "expired", "canceled"]
    status: int = 0
    body: Json | None = None


@dataclass(eq=False, kw_only=True)
class Batch:
    """Requests that were submitted together. A background response is a batch of one."""

    id: str
    path: str
    """Of the endpoint that answers each request."""
    headers: Mapping[str, str] = field(repr=False)
    waiting: dict[str, Json] = field(repr=False)
    """The bodies that have not been run, by the caller's ids."""
    created_at: float
    tier: str = "batch"
    details: Json = field(default_factory=dict, repr=False)
    """Fields that the protocol gives back as they came."""
    outcomes: dict[str, Outcome] = field(default_factory=dict, repr=False)
    cancelled_at: float | None = None
    ends_at: float = 0
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size, self.ends_at = len(self.waiting), self.created_at

    def has_ended(self, now: float) -> bool:
        """Whether its results can be fetched."""
        return len(self.outcomes) == self.size and now >= self.ends_at


Serve = Callable[[str, Mapping[str, str], bytes, Queued], Awaitable[Response]]
"""Answers a path, headers and a body as the ordinary endpoint would."""


class Queue:
    """Runs queued requests at their times."""

    def __init__(self, tiers: Tiers, serve: Serve, seed: int) -> None:
        self.tiers = tiers
        self.random = random.Random(seed)
        self.batches: dict[str, Batch] = {}
        self._serve = serve
        self._due: list[tuple[float, int, Batch, str]] = []
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def new_id(self, prefix: str) -> str:
        """An id that no other object has."""
        return f"{prefix}{next(self._numbers):012d}"

    def has_room_for(self, count: int) -> bool:
        """Whether so many more requests may wait."""
        most = self.tiers.max_queued
        return most is None or count + sum(len(batch.waiting) for batch in list(self.batches.values())) <= most

    def add(self, batch: Batch, takes_s: float) -> None:
        """Give each of the batch's requests a time."""
        with self._lock:
            self.batches[batch.id] = batch
            for place, key in enumerate(self.random.sample(list(batch.waiting), len(batch.waiting)), 1):
                after_s = min(takes_s * place / batch.size, EXPIRES_AFTER_S)
                heapq.heappush(self._due, (batch.created_at + after_s, next(self._numbers), batch, key))

    def cancel(self, batch: Batch, now: float) -> None:
        """Drop the requests that have not been run."""
        with self._lock:
            if batch.cancelled_at is None and not batch.has_ended(now):
                batch.cancelled_at, batch.ends_at = now, now + (self.tiers.cancel_s if batch.tier == "batch" else 0)
                batch.outcomes |= dict.fromkeys(batch.waiting, Outcome("canceled"))
                batch.waiting.clear()

    async def run_due(self, now: float) -> None:
        """Run every request whose time has come, oldest first."""
        while self._due:
            with self._lock:
                if not self._due or self._due[0][0] > now:
                    return
                at, _, batch, key = heapq.heappop(self._due)
                if (body := batch.waiting.pop(key, None)) is None:
                    continue
                batch.ends_at = max(batch.ends_at, at)
            # The client that happened to ask may leave, but the provider goes on.
            await asyncio.shield(self._run(batch, key, body, at))

    async def _run(self, batch: Batch, key: str, body: Json, at: float) -> None:
        batch.outcomes[key] = await self._outcome(batch, body, at)

    async def _outcome(self, batch: Batch, body: Json, at: float) -> Outcome:
        if at >= batch.created_at + EXPIRES_AFTER_S:
            return Outcome("expired")
        if self.random.random() < self.tiers.failure_rate:
            return Outcome("answered", 500)
        if batch.tier == "batch":
            queued = Queued("batch", "processing:batch", at, 1 - self.tiers.hit_rate)
        else:
            queued = Queued(batch.tier, f"completion_window:{batch.tier}", at, 0)
        response = await self._serve(batch.path, batch.headers, json.dumps(body).encode(), queued)
        if response.ending != "complete" or response.content_type != "application/json":
            return Outcome("answered", 500)  # A fault of the connection has no meaning in a queue.
        return Outcome("answered", response.status, json.loads(b"".join(response.chunks)))
