"""A request without text, as the planner and the simulated cache each see it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from symloop.cache import STUB_TOKENS, Clearable, Outline
from symloop.models import BlockKind, Model
from symloop.replay.trace import Step


class NamedBlock(NamedTuple):
    """A block whose `name` stands for its text: blocks with equal names, after equal blocks, are equal."""

    kind: BlockKind
    tokens: int
    name: Hashable


class Prefix(NamedTuple):
    """The request up to one block, as the simulated cache knows it."""

    digest: int
    tokens: int
    position: int


class TextlessRequest:
    """One conversation's current request. What it appends is like no other conversation's, unless `name`s are equal."""

    def __init__(self, model: Model, head: Sequence[NamedBlock], name: Hashable = "") -> None:
        self.model = model
        self.outline = Outline(model, {})
        self.prefixes: list[Prefix] = []
        self.message_ends: list[int] = []
        """Where a provider can put a marker of its own."""
        self._name, self._serials = name, count()
        self._blocks: list[NamedBlock] = []
        self._head_count = len(head)
        self._replace_from(0, head)

    @property
    def tokens(self) -> int:
        """The size of the whole request."""
        return self.prefixes[-1].tokens if self.prefixes else 0

    def advance(self, step: Step) -> int:
        """Become the step's request, and return the tokens that it shares with the one before."""
        kept, name = self._head_count + step.keep, step.id or (self._name, next(self._serials))
        blocks = [NamedBlock(kind, tokens, name) for kind, tokens in step.append]
        if step.model_changed:
            # All requests are billed at one model's prices, but another model has another cache.
            self.outline.model = replace(self.model, id=f"{self.model.id}#{next(self._serials)}")
        if step.prefix_changed or step.model_changed:
            kept, blocks = 0, [block._replace(name=name) for block in self._blocks[:kept]] + blocks
        self._replace_from(kept, blocks, step.block_ids if kept else ())
        return self.prefixes[kept - 1].tokens if kept else 0

    def clear(self, cleared: Sequence[Clearable]) -> None:
        """Put stubs in these blocks' places. As in a live run, the thinking after the first is no longer sent."""
        indexes, start = {each.index for each in cleared}, cleared[0].index
        blocks = self._blocks[start:]
        for at, (kind, _, name) in enumerate(blocks):
            if start + at in indexes:
                blocks[at] = NamedBlock(kind, STUB_TOKENS, ("stub", name))
            elif kind == "thinking":  # It stays as an empty block, so that later steps' `keep` still counts right.
                blocks[at] = NamedBlock(kind, 0, name)
        self._replace_from(start, blocks)

    def _replace_from(self, start: int, blocks: Sequence[NamedBlock], ids: Sequence[str | None] = ()) -> None:
        outline, prefixes = self.outline, self.prefixes
        outline.truncate(start)
        del prefixes[start:]
        self._blocks[start:] = blocks
        while self.message_ends and self.message_ends[-1] >= start:
            self.message_ends.pop()
        digest = prefixes[-1].digest if prefixes else 0
        for at, (kind, tokens, name) in enumerate(blocks):
            # A block's id covers the messages before it too, whether or not those have ids.
            digest = hash((outline.head_digest, ids[at]) if ids and ids[at] else (digest, name))
            outline.add(kind, tokens, digest.to_bytes(8, signed=True), markable=kind != "text" or tokens > 0)
            block = outline.blocks[-1]
            prefixes.append(Prefix(digest, block.end, block.position))
            if block.markable or kind in ("user", "tool_result"):
                self.message_ends.append(block.index)
