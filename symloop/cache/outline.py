"""A request without its text: what kind each block is, how large, and where the turns and tool runs end."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Mapping
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from symloop.models import BlockKind, Model

_INDEX = attrgetter("index")
_HEAD = ("tool", "instructions")
_TOOL_TRAFFIC = ("tool_use", "tool_result")
_SENT_TOGETHER = ("user", "tool_result")
# A smaller block would gain too little from being replaced by a stub.
_LARGE_TOKENS = {"tool_result": 100, "tool_use": 200}


class Block(NamedTuple):
    """One tool, one layer of the instructions, or one part of a message."""

    index: int  # type: ignore[assignment]
    kind: BlockKind
    tokens: int
    """An estimate, for this block alone."""
    end: int
    """The estimates up to and including this block."""
    position: int
    """As the provider's lookback counts."""
    markable: bool
    open_calls: int
    """Tool calls up to here that have no result yet."""
    digest: str
    """Of the tools and instructions up to here; in a message, of the messages up to here."""
    label: str = ""
    """What to call a tool or a layer when it causes a miss."""
    own_digest: str = ""
    """Of a tool or a layer alone."""


class Outline:
    """One conversation's request, kept up to date block by block: tools, then instructions, then messages.

    `settings` are the options whose change invalidates the cache, each as a short digest.
    """

    def __init__(self, model: Model, settings: Mapping[str, str]) -> None:
        self.model = model
        self.settings = dict(settings)
        self.blocks: list[Block] = []
        self.markable: list[Block] = []
        self.boundaries: list[Block] = []
        """The markable blocks that end a message, with no tool call unanswered. One joins when the next is added."""
        self.turns: list[Block] = []
        """The first block of each of the user's messages."""
        self.tool_turn_starts: list[int] = []
        """For each reply that has tool results, the index of its first call, or else of its first result."""
        self.large_tool_blocks: list[Block] = []
        """The calls and results that trimming could clear."""
        self.tool_count = 0
        self.head_count = 0
        """How many blocks are tools or instructions, which together are the request's *head*."""

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def head_digest(self) -> str:
        """Names the tools and instructions together."""
        return self.blocks[self.head_count - 1].digest if self.head_count else ""

    @property
    def automatic_index(self) -> int:
        """The block that the provider's own marker lands on."""
        return next((block.index for block in reversed(self.blocks) if block.kind != "thinking"), 0)

    def finds(self, marker_index: int, entry_index: int) -> bool:
        """Whether a marker on the first block looks back far enough to read an entry at the second."""
        distance = self.blocks[marker_index].position - self.blocks[entry_index].position
        return marker_index >= entry_index and distance < self.model.rules.lookback

    def prefix_digest(self, index: int) -> str:
        """The same in any conversation that starts with the same blocks, up to this one."""
        digest = self.blocks[index].digest
        return digest if index < self.head_count else self.head_digest + digest

    def shareable(self, length: int) -> dict[int, str]:
        """The digests of the prefixes that conversations most often have in common, by their last block."""
        layers, messages = range(self.tool_count, self.head_count), range(self.head_count, length)
        indexes = (*range(self.tool_count)[-1:], *layers[:2], *layers[-4:], *messages[-3:])
        return {index: self.prefix_digest(index) for index in indexes}

    def add(
        self, kind: BlockKind, tokens: int, digest: bytes, markable: bool, label: str = "", own: bytes = b""
    ) -> None:
        """Append a block. `digest` covers the messages up to it. A tool or layer gives its `own`, and a `label`."""
        rules, index = self.model.rules, len(self.blocks)
        last = self.blocks[-1] if index else _BEFORE_THE_FIRST
        same_kind = kind == last.kind
        own_digest = ""
        if kind in _HEAD:
            own_digest = (own or digest)[:8].hex()
            digest = blake2b(f"{last.digest} {own_digest}".encode(), digest_size=8).digest()
            self.head_count += 1
            self.tool_count += kind == "tool"
        run_goes_on = same_kind and kind in _SENT_TOGETHER
        if index > self.head_count and last.markable and not last.open_calls and not run_goes_on:
            self.boundaries.append(last)
        shares_position = same_kind and kind in _TOOL_TRAFFIC and rules.merges_tool_runs
        block = Block(
            index=index,
            kind=kind,
            tokens=tokens,
            end=last.end + tokens,
            position=last.position if shares_position else last.position + 1,
            markable=markable and kind in rules.markable,
            open_calls=_open_calls(last, kind),
            digest=digest[:8].hex(),
            label=label,
            own_digest=own_digest,
        )
        self.blocks.append(block)
        if block.markable:
            self.markable.append(block)
        if kind == "user" and not same_kind:
            self.turns.append(block)
        elif kind in _TOOL_TRAFFIC:
            if _starts_turn(last, kind):
                self.tool_turn_starts.append(index)
            if tokens >= _LARGE_TOKENS[kind]:
                self.large_tool_blocks.append(block)

    def truncate(self, length: int) -> None:
        """Keep the first `length` blocks."""
        if length >= len(self.blocks):
            return
        del self.blocks[length:]
        del self.tool_turn_starts[bisect_left(self.tool_turn_starts, length) :]
        del self.boundaries[bisect_left(self.boundaries, length - 1, key=_INDEX) :]
        for blocks in (self.markable, self.turns, self.large_tool_blocks):
            del blocks[bisect_left(blocks, length, key=_INDEX) :]
        self.tool_count = min(self.tool_count, length)
        self.head_count = min(self.head_count, length)

    def copy(self) -> Outline:
        """An outline that can change without changing this one."""
        twin = copy.copy(self)
        twin.blocks, twin.markable = self.blocks.copy(), self.markable.copy()
        twin.boundaries, twin.turns = self.boundaries.copy(), self.turns.copy()
        twin.tool_turn_starts, twin.large_tool_blocks = self.tool_turn_starts.copy(), self.large_tool_blocks.copy()
        return twin


_BEFORE_THE_FIRST = Block(index=-1, kind="other", tokens=0, end=0, position=0, markable=False, open_calls=0, digest="")


def _starts_turn(last: Block, kind: BlockKind) -> bool:
    """Whether a call or a result after this block belongs to a new reply."""
    return kind == "tool_use" if last.kind == "tool_result" else not last.open_calls


def _open_calls(last: Block, kind: BlockKind) -> int:
    if kind == "tool_result":
        return max(0, last.open_calls - 1)
    # Results come first in their message, so none can arrive after the user or the model has spoken again.
    still_open = 0 if kind == "user" or last.kind == "tool_result" else last.open_calls
    return still_open + (kind == "tool_use")
