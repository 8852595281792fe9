"""A conversation without text, played through the real planner against the simulator's cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from symloop.cache import CacheDriver, Marker, Miss, Outline, Plan, Purpose, WaitKind
from symloop.models import BlockKind, Model
from symloop.replay.trace import Step
from symloop.simulator.prefix_cache import PrefixCache
from symloop.usage import Usage


class _Prefix(NamedTuple):
    """A block as the simulator knows it."""

    digest: int
    tokens: int
    position: int


class TextlessRequest:
    """The current request, as the planner and the provider each see it. No two appended blocks are alike."""

    def __init__(self, model: Model, tools: Sequence[int], layers: Sequence[int]) -> None:
        self.model = model
        self.outline = Outline(model, {})
        self.prefixes: list[_Prefix] = []
        self.message_ends: list[int] = []
        """Where a provider can put a marker of its own."""
        self._head: list[tuple[BlockKind, int]] = [("tool", size) for size in tools]
        self._head += [("instructions", size) for size in layers]
        self._serials = count()
        self._add(self._head)

    def advance(self, step: Step) -> int:
        """Become the step's request, and return the tokens that it shares with the one before."""
        kept = len(self._head) + step.keep
        again = []
        if step.model_changed:
            # All requests are billed at one model's prices, but another model has another cache.
            self.outline.model = replace(self.model, id=f"{self.model.id}#{next(self._serials)}")
        if step.prefix_changed or step.model_changed:
            again, kept = [(block.kind, block.tokens) for block in self.outline.blocks[:kept]], 0
        self.outline.truncate(kept)
        del self.prefixes[kept:]
        while self.message_ends and self.message_ends[-1] >= kept:
            self.message_ends.pop()
        shared = self.prefixes[-1].tokens if kept else 0
        self._add([*again, *step.append])
        return shared

    def _add(self, blocks: Sequence[tuple[BlockKind, int]]) -> None:
        for kind, tokens in blocks:
            serial = next(self._serials)
            self.outline.add(kind, tokens, serial.to_bytes(8), markable=kind != "text" or tokens > 0)
            block = self.outline.blocks[-1]
            self.prefixes.append(_Prefix(serial, block.end, block.position))
            if block.markable or kind in ("user", "tool_result"):
                self.message_ends.append(block.index)


class Call(NamedTuple):
    """One request or refresh, as it was billed."""

    at: float
    plan: Plan
    usage: Usage
    miss: Miss | None


class Player:
    """One conversation of an agent, which starts with a cold cache of its own."""

    def __init__(self, driver: CacheDriver, request: TextlessRequest) -> None:
        self._driver = driver
        self._request = request
        self._cache = PrefixCache(request.model.rules)

    def send(
        self, now: float, purpose: Purpose = "step", pinned: Sequence[Marker] = (), lasting: int | None = None
    ) -> Call:
        """Plan the current request, have the simulated cache bill it, and record the result."""
        request = self._request
        plan = self._driver.plan(request.outline, now=now, purpose=purpose, pinned=pinned, lasting=lasting)
        markers: Any = plan.markers  # A plan's TTLs are all filled in.
        bill = self._cache.request(
            request.prefixes, markers, now, automatic=plan.automatic, boundaries=request.message_ends
        )
        usage = Usage(request.prefixes[-1].tokens, 0, bill.read, sum(bill.written.values()), bill.written)
        return Call(now, plan, usage, self._driver.record(request.outline, plan, usage, started_at=now))

    def wait(self, kind: WaitKind, since: float, until: float, pinned: Sequence[Marker] = ()) -> Iterator[Call]:
        """The refreshes sent between a reply and the next request. The policy is never told when that comes."""
        self._driver.wait(kind, since)
        while (due := self._driver.refresh_at(kind)) is not None:
            now = max(since, due)
            if now >= until or not self._driver.wants_refresh(now):
                return
            yield self.send(now, "refresh", pinned)
