"""One conversation's request, kept encoded, so that an iteration costs only what it adds."""

from __future__ import annotations

import copy
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from symloop.budget.bound import block_sizes
from symloop.cache import Markers, Outline
from symloop.messages import Message, Thinking, json_bytes
from symloop.providers.base import Chunk
from symloop.providers.wire import Piece, Wire
from symloop.runtime.rope import Rope

_NOTHING_HASHED = hashlib.sha256()


class End(NamedTuple):
    """Running totals at the end of the head, or of a message."""

    message: Message | None
    last_sent: Message | None
    """The latest message that has any pieces."""
    blocks: int
    digest: bytes
    guess_tokens: int
    bound_tokens: int
    documents: int


class _Checkpoint(NamedTuple):
    """The body's hash up to an offset of its unmarked bytes."""

    offset: int
    state: hashlib._Hash


class Body(NamedTuple):
    """A request body that lacks only its tail."""

    chunks: list[Chunk]
    state: hashlib._Hash

    def sha256(self, tail: bytes) -> str:
        state = self.state.copy()
        state.update(tail)
        return state.hexdigest()


class Prompt:
    """Built once for an agent and model with only the head; `branch` gives each conversation its own."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.stale_messages = 0
        self.outline = Outline(wire.model, wire.settings)
        self._bytes = Rope()
        self._starts = array("Q", [0])
        """Where each block starts, and where the last one ends."""
        self._mark_at = bytearray()
        self._checkpoints: dict[Markers, _Checkpoint] = {}
        """By the markers that came before. The hash resumes just ahead of the first marker that came or went."""
        rules, options = wire.model.rules, json_bytes(wire.options)
        tools = [piece for piece in wire.head if piece.kind == "tool"]
        overhead = rules.overhead_tokens + len(options)
        if tools or b'"schema"' in options:
            overhead += rules.tool_overhead_tokens
        after_tools = self._add(End(None, None, 0, b"", 0, overhead, 0), tools)
        self.ends = [self._add(after_tools, wire.head[len(tools) :])]
        self._bytes.seal()
        self.tools_tokens = after_tools.guess_tokens
        self.prefix = self.ends[0].digest.hex()
        """Identifies the tools and instructions."""
        self._salt = hashlib.sha256(wire.model.name.encode() + options).hexdigest()[:8]

    def branch(self, stale_messages: int) -> Prompt:
        other = copy.copy(self)
        other.stale_messages = stale_messages
        other.outline, other.ends, other._checkpoints = self.outline.copy(), self.ends.copy(), {}
        other._bytes, other._starts, other._mark_at = self._bytes.copy(), self._starts[:], self._mark_at.copy()
        return other

    def fingerprint(self, messages: int) -> str:
        """Identifies the model, the options and everything through the first `messages` messages."""
        return self._salt + self.ends[messages].digest.hex() if messages < len(self.ends) else ""

    def follow(self, messages: Sequence[Message], count: int, note: Message | None = None) -> None:
        """Become the request for the first `count` messages, and the note after them."""
        kept = min(count, len(self.ends) - 1)
        while kept and self.ends[kept].message is not messages[kept - 1]:
            kept -= 1
        if kept < len(self.ends) - 1:
            self._rewind(kept)
        for index in range(kept, count):
            self._add_message(messages[index], stale=index < self.stale_messages)
        if note:
            self._add_message(note, stale=False)

    def body(self, markers: Markers) -> Body:
        """The exact bytes with these markers, and their SHA-256."""
        cuts = [self._starts[index + 1] - self._mark_at[index] for index, _ in markers]
        chunks: list[Chunk] = []
        known, self._checkpoints = self._checkpoints, {}
        done, state = 0, _NOTHING_HASHED
        for count, cut in enumerate([*cuts, self._starts[-1]]):
            before = markers[:count]
            unhashed = self._bytes.views(done, cut)
            if count:
                unhashed.insert(0, self.wire.marker(before[-1].ttl or ""))
            chunks += unhashed
            if (point := known.get(before)) and point.offset <= cut:
                state, unhashed = point.state, self._bytes.views(point.offset, cut)
            if unhashed:
                state = state.copy()
                for chunk in unhashed:
                    state.update(chunk)
            self._checkpoints[before] = _Checkpoint(done := cut, state)
        return Body(chunks, state)

    def _add_message(self, message: Message, *, stale: bool) -> None:
        last = self.ends[-1]
        pieces = self.wire.encode(message, last.last_sent, stale=stale)
        end = self._add(last, pieces, message)
        if not stale and any(isinstance(block, Thinking) for block in message.blocks):
            # Thinking comes back summarised or encrypted, and counts in full when it is replayed.
            end = end._replace(bound_tokens=end.bound_tokens + message.output_tokens)
        self.ends.append(end)

    def _add(self, end: End, pieces: Iterable[Piece], message: Message | None = None) -> End:
        _, last_sent, blocks, digest, guess_tokens, bound_tokens, documents = end
        for piece in pieces:
            data = piece.lead + piece.data
            digest = hashlib.sha256(digest + data).digest()[:16]
            guess, bound = block_sizes(len(piece.data), piece.media, self.wire.model.rules)
            if message:
                self.outline.add(piece.kind, guess, digest, bool(piece.mark_at))
            else:
                own = hashlib.sha256(piece.data).digest()[:16]
                self.outline.add(piece.kind, guess, digest, bool(piece.mark_at), piece.label, own=own)
            self._bytes.append(data)
            self._starts.append(len(self._bytes))
            self._mark_at.append(piece.mark_at)
            last_sent, blocks = message, blocks + 1
            guess_tokens, bound_tokens = guess_tokens + guess, bound_tokens + bound
            documents += sum(not item.is_image for item in piece.media)
        return End(message, last_sent, blocks, digest, guess_tokens, bound_tokens, documents)

    def _rewind(self, messages: int) -> None:
        blocks = self.ends[messages].blocks
        del self.ends[messages + 1 :], self._starts[blocks + 1 :], self._mark_at[blocks:]
        self._bytes.truncate(self._starts[-1])
        self.outline.truncate(blocks)
        self._checkpoints = {key: point for key, point in self._checkpoints.items() if point.offset <= self._starts[-1]}
