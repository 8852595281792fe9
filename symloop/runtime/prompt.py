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
    """The body's hash up to a block, given the markers before it."""

    block: int
    markers: Markers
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
        self._checkpoints: list[_Checkpoint] = []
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
        other.outline, other.ends, other._checkpoints = self.outline.copy(), self.ends.copy(), []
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
        return Body(self._chunks(0, len(self._mark_at), markers), self._hash(markers))

    def _chunks(self, first: int, stop: int, markers: Markers) -> list[Chunk]:
        """The bytes of a range of blocks, with their markers."""
        chunks: list[Chunk] = []
        done = self._starts[first]
        for index, ttl in markers:
            if first <= index < stop:
                cut = self._starts[index + 1] - self._mark_at[index]
                chunks += (*self._bytes.chunks(done, cut), self.wire.marker(ttl or ""))
                done = cut
        return chunks + self._bytes.chunks(done, self._starts[stop])

    def _hash(self, markers: Markers) -> hashlib._Hash:
        """SHA-256 of the exact bytes, resumed from just before the first marker that came or went."""

        def before(block: int) -> Markers:
            return tuple([marker for marker in markers if marker.index < block])

        valid = [point for point in self._checkpoints if point.markers == before(point.block)]
        done, _, state = valid[-1] if valid else (0, (), hashlib.sha256())
        stops = [*(marker.index for marker in markers), len(self._mark_at)]
        self._checkpoints = [point for point in valid if point.block in stops]
        for stop in stops:
            if stop > done:
                state = state.copy()
                for chunk in self._chunks(done, stop, markers):
                    state.update(chunk)
                self._checkpoints.append(_Checkpoint(done := stop, before(stop), state))
        return state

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
        self._checkpoints = [point for point in self._checkpoints if point.block <= blocks]
