"""A provider's prompt cache, counted in tokens and free of any protocol.

A request costs O(markers x lookback) however long its prompt is. Where the provider manages the cache, it costs
O(blocks that are not cached yet).
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from symloop.models import Rules, ttl_seconds

Mark = tuple[int, str]
"""A marker: the index of its block, and its TTL."""

_IMPLICIT_LOOKBACK = 20
_FIRST_CONSULTED, _LATEST_CONSULTED = 2, 50
_MANAGED_TTL, _MANAGED_MIN_TOKENS, _MANAGED_STEP_TOKENS = "5m", 1024, 128


class Block(Protocol):
    """What the cache needs to know of one block of a prompt."""

    @property
    def digest(self) -> Hashable:
        """Names the whole prefix through this block."""

    @property
    def tokens(self) -> int:
        """The size of the whole prefix through this block."""

    @property
    def position(self) -> int:
        """Its place for lookback. It never falls, and a merged run of tool calls or results shares one."""


@dataclass(frozen=True, slots=True)
class Switches:
    """What the providers' documents leave open. Each default is the costlier reading."""

    writes_below_hit: bool = False
    """Whether a new marker inside the prefix that was read gets an entry, at no charge."""
    long_marker_reads_short_entry: bool = False
    """Whether a 1h marker finds a 5m entry. The entry stays a 5m one."""
    reads_inside_tool_runs: bool = False
    """Whether lookback finds an entry in the middle of a merged run of tool calls or results."""


class Receipt(NamedTuple):
    """How one prompt is billed."""

    read: int
    written: dict[str, int]
    """By TTL."""
    uncached: int
    hit: int
    """The index of the last block that was read, or -1."""
    entries: Sequence[tuple[Hashable, str, float]] = ()
    """What `publish` stores: digest, TTL and the start of the request."""

    @property
    def tokens(self) -> int:
        """All of the input that is billed."""
        return self.read + sum(self.written.values()) + self.uncached


class PrefixCache:
    """One model's cache. Time must not run backwards: start a new cache instead."""

    def __init__(self, rules: Rules, switches: Switches | None = None) -> None:
        self.rules = rules
        self.switches = switches or Switches()
        # A table for each TTL is in order of expiry, so the dead entries are at its front.
        self._expiries: dict[str, OrderedDict[Hashable, float]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._expiries.values()))

    def request(
        self,
        blocks: Sequence[Block],
        markers: Sequence[Mark],
        now: float,
        *,
        automatic: str | None = None,
        boundaries: Sequence[int] | None = None,
    ) -> Receipt:
        """`begin` and `publish`, for a request that no other overlaps."""
        receipt = self.begin(blocks, markers, now, automatic=automatic, boundaries=boundaries)
        self.publish(receipt)
        return receipt

    def begin(
        self,
        blocks: Sequence[Block],
        markers: Sequence[Mark],
        now: float,
        *,
        automatic: str | None = None,
        boundaries: Sequence[int] | None = None,
        miss: bool = False,
    ) -> Receipt:
        """Read, renew and bill. What the request writes is unreadable until `publish`.

        `markers` are legal and in block order. `automatic` is the TTL of a marker that the provider places itself,
        on the last of `boundaries` (by default, every block); a provider with implicit writes places one whenever
        there are no markers. `miss` stands for a request that was routed away from its entries.
        """
        if not blocks:
            return Receipt(0, {}, 0, -1)
        self._forget_expired(now)
        rules = self.rules
        if not rules.slots:
            return self._begin_managed(blocks, automatic or _MANAGED_TTL, now, miss)
        if rules.implicit_writes and not markers:
            automatic = automatic or rules.ttls[0]
        if boundaries is None:
            boundaries = range(len(blocks))
        own = [(boundaries[-1], automatic)] if automatic and boundaries else []
        writers = [*markers, *own][-rules.slots :]
        writers = [mark for mark in writers if blocks[mark[0]].tokens >= (rules.min_tokens or 0)]
        if miss or not writers:
            return self._bill(blocks, writers, [], now)
        if not rules.implicit_writes:
            return self._bill(blocks, writers, self._look_back(blocks, writers, now), now)
        points = [*markers[:_FIRST_CONSULTED], *markers[_FIRST_CONSULTED:][-_LATEST_CONSULTED:]]
        for _, ttl in own:
            points += [(index, ttl) for index in (boundaries[0], *boundaries[-1 - _IMPLICIT_LOOKBACK :])]
        return self._bill(blocks, writers, self._look_at(blocks, points, now), now)

    def publish(self, receipt: Receipt) -> None:
        """The response has begun, so other requests can read what this one wrote."""
        for digest, ttl, started_at in receipt.entries:
            self._keep(digest, ttl, started_at)

    def _look_back(self, blocks: Sequence[Block], markers: Sequence[Mark], now: float) -> list[Mark]:
        """Renew and return the longest entry in any marker's window, and those at the markers inside it."""
        hit, hit_ttl = -1, None
        for marked, ttl in reversed(markers):
            shortest = None if self.switches.long_marker_reads_short_entry else ttl
            floor, later = blocks[marked].position - self.rules.lookback, None
            for index in range(marked, hit, -1):
                block = blocks[index]
                if block.position <= floor:
                    break
                reachable = block.position != later or self.switches.reads_inside_tool_runs
                if reachable and (found := self._live_ttl(block.digest, now, shortest)):
                    hit, hit_ttl = index, found
                    break
                later = block.position
        if hit_ttl is None:
            return []
        inside = ((index, self._live_ttl(blocks[index].digest, now)) for index, _ in markers if index < hit)
        held = [*((index, ttl) for index, ttl in inside if ttl), (hit, hit_ttl)]
        for index, ttl in held:
            self._keep(blocks[index].digest, ttl, now)
        return held

    def _look_at(self, blocks: Sequence[Block], points: Iterable[Mark], now: float) -> list[Mark]:
        """Renew and return the entries at exactly these points. A short read does not restart a long clock."""
        held = []
        for index, asked in points:
            digest = blocks[index].digest
            if ttl := self._live_ttl(digest, now):
                self._keep(digest, min(asked, ttl, key=ttl_seconds), now)
                held.append((index, ttl))
        return held

    def _bill(self, blocks: Sequence[Block], writers: Sequence[Mark], held: Sequence[Mark], now: float) -> Receipt:
        """Bill each token once: as a read, or at the longest write that covers it."""
        hit = max(held)[0] if held else -1
        covered, read, entries = 0, 0, []
        written: dict[str, int] = {}
        for ttl in reversed(self.rules.ttls):
            # Where TTLs come in any order, a longer one rewrites what only a shorter one holds.
            usable = hit
            if not self.rules.longest_ttl_first:
                usable = max((index for index, own in held if ttl_seconds(own) >= ttl_seconds(ttl)), default=-1)
            if usable >= 0 and (more := blocks[usable].tokens - covered) > 0:
                read, covered = read + more, covered + more
            for index, asked in writers:
                if asked != ttl:
                    continue
                if index > usable or (self.switches.writes_below_hit and index < usable):
                    entries.append((blocks[index].digest, ttl, now))
                if (more := blocks[index].tokens - covered) > 0:
                    written[ttl], covered = written.get(ttl, 0) + more, covered + more
        return Receipt(read, written, blocks[-1].tokens - covered, hit if read else -1, entries)

    def _begin_managed(self, blocks: Sequence[Block], ttl: str, now: float, miss: bool) -> Receipt:
        """The provider keeps every prefix at no premium, and reads in whole steps."""
        hit = -1 if miss else len(blocks) - 1
        while hit >= 0 and not self._live_ttl(blocks[hit].digest, now):
            hit -= 1
        read = blocks[hit].tokens // _MANAGED_STEP_TOKENS * _MANAGED_STEP_TOKENS if hit >= 0 else 0
        if read < (self.rules.min_tokens or _MANAGED_MIN_TOKENS):
            read = 0
        entries = [(blocks[index].digest, ttl, now) for index in range(max(hit, 0), len(blocks))]
        return Receipt(read, {}, blocks[-1].tokens - read, hit if read else -1, entries)

    def _live_ttl(self, digest: Hashable, now: float, shortest: str | None = None) -> str | None:
        """The longest TTL under which this prefix is alive, if that is no shorter than `shortest`."""
        longest = None
        for ttl, expiries in self._expiries.items():
            if expiries.get(digest, now) > now and (shortest is None or ttl_seconds(ttl) >= ttl_seconds(shortest)):
                longest = shortest = ttl
        return longest

    def _keep(self, digest: Hashable, ttl: str, since: float) -> None:
        if ttl not in self._expiries:
            self._expiries[ttl] = OrderedDict()
        expiries = self._expiries[ttl]
        expiries[digest] = max(since + ttl_seconds(ttl), expiries.pop(digest, since))

    def _forget_expired(self, now: float) -> None:
        for expiries in self._expiries.values():
            while expiries and next(iter(expiries.values())) <= now:
                expiries.popitem(last=False)
