"""What a strategy sees when it places markers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, overload

from symloop.cache.entries import Entry
from symloop.cache.outline import Block, Outline
from symloop.cache.waits import Pace, WaitKind, rates_for
from symloop.models import Rates, Rules

_INDEX = attrgetter("index")


class Blocks(Sequence[Block]):
    """A read-only window on a list, so that a long history is never copied."""

    __slots__ = ("_blocks", "_last", "_window")

    def __init__(self, blocks: list[Block], start: int, stop: int, last: Block | None = None) -> None:
        self._blocks, self._window, self._last = blocks, range(start, stop), last

    def __len__(self) -> int:
        return len(self._window) + (self._last is not None)

    @overload
    def __getitem__(self, at: int) -> Block: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Block]: ...
    def __getitem__(self, at: int | slice) -> Block | Sequence[Block]:
        if isinstance(at, slice):
            return tuple(self[each] for each in range(len(self))[at])
        if self._last is None:
            return self._blocks[self._window[at]]
        at = range(len(self))[at]
        return self._last if at == len(self._window) else self._blocks[self._window[at]]

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(slots=True, kw_only=True)
class Layout:
    """One request. It ends at the last block that will be sent again, so a throw-away note is not in it."""

    _outline: Outline
    _length: int
    _scale: float
    """Corrects the outline's estimates."""
    _too_short_through: int
    """The last block of a prefix that was marked and that the provider did not cache, or -1."""
    slots: int
    """How many markers the strategy may return."""
    ttl: str | None
    """The policy's TTL; None when it leaves the choice open."""
    tools_ttl: str | None
    """The TTL that the policy gives the tools alone."""
    now: float
    entries: tuple[Entry, ...]
    """This conversation's live entries that the request starts with, shallowest first."""
    can_refresh: frozenset[WaitKind]
    """The waits during which an entry could be kept alive."""
    pace: Pace
    learned: Any
    """What the strategy's `learn` last returned; None at first."""
    chance_of_next: float | None = None
    """The chance that the conversation promptly sends another request, where the caller knows it."""

    @property
    def rules(self) -> Rules:
        """The model's slots, TTLs, lookback and minimum."""
        return self._outline.model.rules

    @property
    def rates(self) -> Rates:
        """Prices per token at this size. For an unpriced model they are typical ones, good for ratios."""
        return rates_for(self._outline.model, self.tokens(self._length - 1) if self._length else 0)

    @property
    def blocks(self) -> Sequence[Block]:
        """The tools, then the instructions, then the messages."""
        return Blocks(self._outline.blocks, 0, self._length)

    @property
    def tools(self) -> Sequence[Block]:
        """One block for each tool's definition."""
        return Blocks(self._outline.blocks, 0, self._outline.tool_count)

    @property
    def instructions(self) -> Sequence[Block]:
        """One block for each layer of the instructions."""
        return Blocks(self._outline.blocks, self._outline.tool_count, self._outline.head_count)

    @property
    def first_message(self) -> int:
        """The index at which the tools and instructions end."""
        return self._outline.head_count

    @property
    def markable(self) -> Sequence[Block]:
        """The blocks that can carry a marker."""
        return self._within(self._outline.markable)

    @property
    def turns(self) -> Sequence[Block]:
        """The first block of each of the user's messages."""
        return self._within(self._outline.turns)

    @property
    def tail(self) -> Block | None:
        """The last markable block of the messages."""
        block = self.markable_before(self._length)
        return block if block and block.index >= self._outline.head_count else None

    @property
    def prefixes(self) -> dict[int, str]:
        """Digests, by block, of the tools, some layers and the last messages, to recognise in other conversations."""
        return self._outline.shareable(self._length)

    @property
    def can_be_automatic(self) -> bool:
        """Whether `Marker(AUTOMATIC)` is legal, and would land on a block that will be sent again."""
        return self.rules.automatic and self._length == len(self._outline)

    @property
    def needs_automatic(self) -> bool:
        """Whether only `Marker(AUTOMATIC)` can reach the end, as where tool results cannot be marked."""
        return self.can_be_automatic and self._length > self.first_message and not self._outline.blocks[-1].markable

    def reader_of(self, entry_index: int) -> Block | None:
        """The nearest block whose marker would read the entry: its own, if that is markable."""
        markable = self._outline.markable
        at = bisect_left(markable, entry_index, key=_INDEX)
        block = markable[at] if at < len(markable) else None
        return block if block and block.index < self._length and self.finds(block.index, entry_index) else None

    def markable_before(self, index: int) -> Block | None:
        """The last block before this index that can carry a marker."""
        count = _count_before(self._outline.markable, index)
        return self._outline.markable[count - 1] if count else None

    def boundaries(self, start: int = 0) -> Sequence[Block]:
        """The markable messages from block `start` on at which every tool call has its result, and the tail."""
        tail, closed = self.tail, self._outline.boundaries
        if tail is None or tail.index < start:
            return ()
        return Blocks(closed, bisect_left(closed, start, key=_INDEX), bisect_left(closed, tail.index, key=_INDEX), tail)

    def tokens(self, index: int) -> int:
        """The size of the prefix that ends at this block: an estimate, corrected by the last reported size."""
        return round(self._outline.blocks[index].end * self._scale)

    def reaches_minimum(self, index: int) -> bool:
        """Whether the prefix seems long enough to be cached. A marker on a shorter one is ignored, and is free."""
        if any(entry.index <= index for entry in self.entries):
            return True
        return index > self._too_short_through and self.tokens(index) >= (self.rules.min_tokens or 0)

    def finds(self, marker_index: int, entry_index: int) -> bool:
        """Whether a marker on the first block looks back far enough to read an entry at the second."""
        return self._outline.finds(marker_index, entry_index)

    def copy(self) -> Layout:
        """A layout that stays as it is when the conversation goes on."""
        return replace(self, _outline=self._outline.copy())

    def _within(self, blocks: list[Block]) -> Blocks:
        return Blocks(blocks, 0, _count_before(blocks, self._length))


def _count_before(blocks: list[Block], index: int) -> int:
    if not blocks or blocks[-1].index < index:  # Nearly every question is about the end of the request.
        return len(blocks)
    return bisect_left(blocks, index, key=_INDEX)
