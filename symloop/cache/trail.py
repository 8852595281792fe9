"""The digests of the last request, which tell how much of it the next one repeats and what has changed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from symloop.cache.outline import Block, Outline

_UNKNOWN = ""


class Trail:
    def __init__(self) -> None:
        self.model = ""
        self.settings: Mapping[str, str] = {}
        self.head_digest = ""
        self.head: list[Block] = []
        self.messages: list[str] = []
        self._head_saved = False
        self._messages_saved = 0

    def shared(self, outline: Outline) -> int:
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

    def follow(self, outline: Outline, shared: int) -> None:
        if (outline.model.name, outline.head_digest, outline.settings) != (self.model, self.head_digest, self.settings):
            self.model, self.head_digest, self.settings = outline.model.name, outline.head_digest, outline.settings
            self.head = outline.blocks[: outline.head_count]
            self._head_saved = False
        kept = max(0, shared - outline.head_count)
        self.messages[kept:] = [block.digest for block in outline.blocks[outline.head_count + kept :]]
        self._messages_saved = min(self._messages_saved, kept)

    def snapshot(self, full: bool) -> dict[str, Any]:
        """What is new since the last snapshot. The last message is always there, so that it can stand alone."""
        start = 0 if full else max(0, min(self._messages_saved, len(self.messages) - 1))
        saved = {
            "model": self.model,
            "settings": self.settings,
            "head_digest": self.head_digest,
            "from": start,
            "messages": self.messages[start:],
        }
        if full or not self._head_saved:
            saved["head"] = [(block.kind, block.digest, block.label, block.own_digest) for block in self.head]
        self._head_saved, self._messages_saved = True, len(self.messages)
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        if "head" in saved or saved["head_digest"] != self.head_digest:
            self.head = [
                Block(index, kind, 0, 0, 0, False, 0, *digests)
                for index, (kind, *digests) in enumerate(saved.get("head", ()))
            ]
        self.model, self.settings, self.head_digest = saved["model"], saved["settings"], saved["head_digest"]
        self.messages += [_UNKNOWN] * (saved["from"] - len(self.messages))
        self.messages[saved["from"] :] = saved["messages"]
        self._head_saved, self._messages_saved = True, len(self.messages)
