"""A request's prompt with no text: its items, and their outline for the cache planner."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from hashlib import sha256
from itertools import accumulate, takewhile
from operator import eq

from symloop.cache import Outline
from symloop.meter.items import Item, ItemBlock
from symloop.models import Model


class Prompt:
    """The items of a request. It never changes once it has an outline, so conversations and threads can share it."""

    outline: Outline

    def __init__(self, owner: Hashable, fields: Sequence[Item], listed: Sequence[Item]) -> None:
        self.owner = owner
        self.items = [*fields, *listed]
        self.field_count = len(fields)
        """How many of the items are fields. The others are in the request's list of messages."""
        self.head_count = len(fields) + sum(1 for _ in takewhile(lambda item: item.is_instructions, listed))
        """How many of the items are tools and instructions."""
        digests = [item.digest for item in self.items]
        self.head_digests, self.message_digests = digests[: self.head_count], digests[self.head_count :]
        self.starts = list(accumulate([len(item.blocks) for item in self.items], initial=0))
        """The index of each item's first block, and last the number of blocks."""

    def key(self, messages: int) -> int:
        """Stands for the owner and this many messages. The head is left out, so that a change to it is seen as one."""
        return hash((self.owner, *self.message_digests[:messages]))

    def shared_messages(self, other: Prompt) -> int:
        """How many leading messages the two have in common, whatever their tools and instructions."""
        ours, theirs = self.message_digests, other.message_digests
        if ours[: len(theirs)] == theirs:
            return len(theirs)
        return sum(takewhile(bool, map(eq, ours, theirs)))

    def extends(self, other: Prompt) -> bool:
        """Whether it starts with the whole of the other."""
        return self.head_digests == other.head_digests and self.shared_messages(other) == len(other.message_digests)

    def find_block(self, index: int) -> tuple[int, ItemBlock]:
        """The number of the item that has this block of the outline, and the block."""
        number = bisect_right(self.starts, index) - 1
        return number, self.items[number].blocks[index - self.starts[number]]

    def make_outline(self, model: Model, settings: Mapping[str, str], earlier: Prompt | None) -> None:
        """Set `outline`. Only the items that an `earlier` prompt did not have are gone through."""
        if earlier and earlier.outline.model is model and earlier.head_digests == self.head_digests:
            done = self.head_count + self.shared_messages(earlier)
            outline = earlier.outline.copy()
            outline.truncate(self.starts[done])
            outline.settings = dict(settings)
        else:
            done, outline = 0, Outline(model, settings)
        for number, item in enumerate(self.items[done:], done):
            for block in item.blocks:
                _add(outline, block, in_head=number < self.head_count)
        self.outline = outline


def _add(outline: Outline, block: ItemBlock, *, in_head: bool) -> None:
    markable = block.slot is not None
    if in_head:
        kind = block.kind if block.kind == "tool" else "instructions"
        outline.add(kind, block.guess_tokens, block.digest, markable=markable, label=block.label, own=block.digest)
    else:
        before = outline.blocks[-1].digest if len(outline) > outline.head_count else ""
        digest = sha256(before.encode() + block.digest).digest()
        outline.add(block.kind, block.guess_tokens, digest, markable=markable)
