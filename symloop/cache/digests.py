"""The digests of the last request, which tell how much of it the next one repeats and what has changed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from symloop.cache.outline import Outline


class HeadBlock(NamedTuple):
    """A tool or a layer of the instructions. The fields are those of `Block`."""

    kind: str
    digest: str
    label: str
    own_digest: str
    tokens: int = 0


class RequestDigests:
    """A digest for each block of one request. Each covers the blocks before it too."""

    def __init__(self) -> None:
        self.model = ""
        self.settings: Mapping[str, str] = {}
        self.head_digest = ""
        self.head: list[HeadBlock] = []
        self.messages: list[str] = []
        self.is_head_saved = False
        """Whether a snapshot has `head` as it is now."""
        self.messages_saved = 0
        """How many of `messages` the snapshots have as they are now."""

    def count_shared(self, outline: Outline) -> int:
        """How many leading blocks are as they were. Digests are cumulative, so the search is binary."""
        blocks, start = outline.blocks, outline.head_count
        if outline.model.name != self.model:
            return 0
        if outline.head_digest != self.head_digest:
            count = min(start, len(self.head))
            return bisect_left(range(count), True, key=lambda at: blocks[at].digest != self.head[at].digest)
        count = min(len(blocks) - start, len(self.messages))
        if count and blocks[start + count - 1].digest != self.messages[count - 1]:
            count = bisect_left(range(count), True, key=lambda at: blocks[start + at].digest != self.messages[at])
        return start + count

    def update(self, outline: Outline, shared: int) -> None:
        """Become the digests of this request, whose first `shared` blocks are as they were."""
        if (outline.model.name, outline.head_digest, outline.settings) != (self.model, self.head_digest, self.settings):
            self.model, self.head_digest, self.settings = outline.model.name, outline.head_digest, outline.settings
            self.head = head_blocks(outline)
            self.is_head_saved = False
        kept = max(0, shared - outline.head_count)
        self.messages[kept:] = [block.digest for block in outline.blocks[outline.head_count + kept :]]
        self.messages_saved = min(self.messages_saved, kept)


def head_blocks(outline: Outline) -> list[HeadBlock]:
    """The outline's tools and instructions."""
    head = outline.blocks[: outline.head_count]
    return [HeadBlock(block.kind, block.digest, block.label, block.own_digest, block.tokens) for block in head]
