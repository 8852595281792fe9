"""One conversation's request, kept encoded, so that a step costs only what it adds.

The bytes are kept without markers, and a body is made by splicing this step's markers in. The ledger wants the SHA-256
of each body, and hashing a long history at every step would break that rule. So the hash's state is saved just before
each marker and at the end. The next body resumes from the last saved state that has the same markers ahead of it.
"""

from __future__ import annotations

import copy
import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from symloop.budget.bound import block_sizes
from symloop.cache import Markers, Outline
from symloop.messages import Message, Thinking, ToolCall, ToolResult, json_bytes
from symloop.metering import least_tokens
from symloop.providers.wire import Piece, Wire
from symloop.session import Step, VisibleMessages

_NOTHING_HASHED = hashlib.sha256()
_MOST_TOOLS_FOUND = 20  # Four searches, each of which gives five.
# The model's own turns are not among these, since providers leave earlier reasoning out of the prompt.
_ALWAYS_COUNTED = ("tool", "instructions", "user", "tool_result")


class Totals(NamedTuple):
    """Running totals at the end of a message, or at the end of the tools and instructions."""

    message: Message | None = None
    last_sent: Message | None = None
    """The latest message that added any bytes. One that holds only stale thinking adds none."""
    blocks: int = 0
    digest: bytes = b""
    guess_tokens: int = 0
    bound_tokens: int = 0
    least_tokens: int = 0
    documents: int = 0
    has_images: bool = False


class _SavedHash(NamedTuple):
    offset: int
    """How many of the unmarked bytes the state covers."""
    state: hashlib._Hash


class EncodedRequest:
    """It is built once for an agent and a model, with no messages. `branch` gives each conversation its own."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.outline = Outline(wire.model, wire.settings)
        self.stale_messages = 0
        """How many leading messages come from an earlier epoch, and so are sent without their thinking."""
        self.call_ids: set[str] = set()
        self.sent: list[Message] = []
        """The messages that added any bytes."""
        self._followed: VisibleMessages | None = None
        self._bytes = bytearray()
        self._block_ends = array("Q")
        self._marker_offsets = array("Q")
        """For each block, where in the bytes its marker would go."""
        self._saved_hashes: dict[Markers, _SavedHash] = {}
        """Each is found by the markers that its state has taken in."""
        rules, options = wire.model.rules, json_bytes(wire.options)
        tools = [piece for piece in wire.head if piece.kind == "tool"]
        overhead = rules.overhead_tokens + len(options)
        if tools or wire.has_output_schema:
            overhead += rules.tool_overhead_tokens
        after_tools = self._add(Totals(bound_tokens=overhead), tools)
        self.totals = [self._add(after_tools, wire.head[len(tools) :])]
        """Item `n` is for the tools, the instructions and the first `n` messages."""
        self.tools_tokens = after_tools.guess_tokens
        deferred = sorted(len(piece.data) for piece in tools if piece.is_deferred)
        self.findable_tokens = sum(deferred[-_MOST_TOOLS_FOUND:])
        """A bound on the definitions that the provider's tool search may add within one call."""
        self.prefix = self.totals[0].digest.hex()
        """Identifies the tools and instructions."""
        self._model_and_options = hashlib.sha256(wire.model.name.encode() + options).hexdigest()[:8]

    def branch(self, stale_messages: int) -> EncodedRequest:
        """A copy that a conversation can add its messages to."""
        other = copy.copy(self)
        other.stale_messages = stale_messages
        other.outline, other.totals, other.call_ids = self.outline.copy(), self.totals.copy(), self.call_ids.copy()
        other.sent = []
        other._bytes, other._block_ends = self._bytes.copy(), self._block_ends[:]
        other._marker_offsets, other._saved_hashes = self._marker_offsets[:], {}
        return other

    @property
    def size_bytes(self) -> int:
        """The size of the request without its markers and its tail."""
        return len(self._bytes)

    @property
    def head_bytes(self) -> int:
        """The size of the tools and instructions in it."""
        return self._block_ends[self.totals[0].blocks - 1] if self.totals[0].blocks else 0

    def fingerprint(self, messages: int) -> str:
        """Identifies the model, the options and everything through the first `messages` messages."""
        return self._model_and_options + self.totals[messages].digest.hex() if messages < len(self.totals) else ""

    def reported_start(self, step: Step | None) -> tuple[int, Totals] | None:
        """If this request starts with that step's, the size that the provider reported for it, and where it ends."""
        if step and step.usage and step.usage.input_tokens and self.fingerprint(step.messages) == step.fingerprint:
            return step.usage.input_tokens, self.totals[step.messages]
        return None

    def follow(self, messages: VisibleMessages, count: int, *notes: Message) -> None:
        """Become the request for the first `count` messages, and the notes after them."""
        kept = min(count, len(self.totals) - 1)
        if messages is not self._followed:  # There was an edit. Otherwise only the end can differ.
            kept = next((at for at in range(kept) if self.totals[at + 1].message is not messages[at]), kept)
            self._followed = messages
        while kept and self.totals[kept].message is not messages[kept - 1]:
            kept -= 1
        if kept < len(self.totals) - 1:
            self._truncate(kept)
        for index in range(kept, count):
            self._add_message(messages[index], stale=index < self.stale_messages or index in messages.without_thinking)
        for note in notes:
            self._add_message(note, stale=False)
        # Claude loses its cached messages when a request gains its first image, as it does when an option changes.
        counts_images = self.totals[-1].has_images and "claude" in self.wire.model.id
        self.outline.settings = {**self.wire.settings, **({"images": "present"} if counts_images else {})}

    def origin_of(self, block_index: int) -> tuple[int, int]:
        """Where a tool call or a result of the outline comes from: its message's position, and its place in that."""
        position = bisect_right(self.totals, block_index, key=attrgetter("blocks")) - 1
        blocks, message = self.outline.blocks, self.totals[position + 1].message
        assert message is not None
        # A wire may add pieces of its own or leave some out, but it keeps the calls, and the results, in their order.
        kind = blocks[block_index].kind
        number = sum(block.kind == kind for block in blocks[self.totals[position].blocks : block_index])
        wanted = ToolCall if kind == "tool_use" else ToolResult
        return position, [at for at, block in enumerate(message.blocks) if isinstance(block, wanted)][number]

    def body(self, markers: Markers, tail: bytes) -> bytes:
        """The exact bytes to send."""
        parts: list[bytes | memoryview] = []
        start, unmarked = 0, memoryview(self._bytes)
        for index, ttl in markers:
            offset = self._marker_offsets[index]
            parts += unmarked[start:offset], self.wire.marker(ttl or "")
            start = offset
        return b"".join([*parts, unmarked[start:], tail])

    def hash_without_tail(self, markers: Markers) -> hashlib._Hash:
        """The state of SHA-256 after a body with these markers, up to its tail. Copy it before adding to it."""
        saved, self._saved_hashes = self._saved_hashes, {}
        offsets = [*(self._marker_offsets[index] for index, _ in markers), len(self._bytes)]
        start, state = 0, _NOTHING_HASHED
        with memoryview(self._bytes) as unmarked:
            for count, end in enumerate(offsets):
                ahead = markers[:count]
                if (known := saved.get(ahead)) and known.offset <= end:
                    start, state = known.offset, known.state.copy()
                else:
                    state = state.copy()
                    state.update(self.wire.marker(ahead[-1].ttl or "") if ahead else b"")
                state.update(unmarked[start:end])
                start, self._saved_hashes[ahead] = end, _SavedHash(end, state)
        return state

    def _add_message(self, message: Message, *, stale: bool) -> None:
        last = self.totals[-1]
        pieces = self.wire.encode(message, last.last_sent, stale=stale, sent=self.sent) if message.blocks else ()
        if pieces:
            self.sent.append(message)
        totals = self._add(last, pieces, message)
        if message.role == "assistant":
            self.call_ids.update([call.id for call in message.calls])
            if not stale and any(isinstance(block, Thinking) for block in message.blocks):
                # Thinking comes back summarised or encrypted, and counts in full when it is replayed.
                totals = totals._replace(bound_tokens=totals.bound_tokens + message.output_tokens)
        self.totals.append(totals)

    def _add(self, before: Totals, pieces: Iterable[Piece], message: Message | None = None) -> Totals:
        last_sent, digest, documents = before.last_sent, before.digest, before.documents
        guess_tokens, bound_tokens = before.guess_tokens, before.bound_tokens
        least, has_images = before.least_tokens, before.has_images
        for piece in pieces:
            data = piece.lead + piece.data
            digest = hashlib.sha256(digest + data).digest()[:16]
            guess, bound = block_sizes(len(piece.data), piece.media, self.wire.model.rules)
            guess = 0 if piece.is_deferred else guess  # It is sent, but the model reads it only after finding it.
            if message:
                self.outline.add(piece.kind, guess, digest, markable=bool(piece.mark_at))
            else:  # A miss names the tool or the layer that changed, so each needs a digest of its own.
                own = hashlib.sha256(piece.data).digest()[:16]
                self.outline.add(piece.kind, guess, digest, markable=bool(piece.mark_at), label=piece.label, own=own)
            self._bytes += data
            self._block_ends.append(len(self._bytes))
            self._marker_offsets.append(len(self._bytes) - piece.mark_at)
            last_sent, guess_tokens, bound_tokens = message, guess_tokens + guess, bound_tokens + bound
            if piece.media:
                documents += sum(not item.is_image for item in piece.media)
                has_images = has_images or any(item.is_image for item in piece.media)
            elif piece.kind in _ALWAYS_COUNTED and not piece.is_deferred:
                least += least_tokens(piece.data)
        return Totals(
            message=message,
            last_sent=last_sent,
            blocks=len(self._block_ends),
            digest=digest,
            guess_tokens=guess_tokens,
            bound_tokens=bound_tokens,
            least_tokens=least,
            documents=documents,
            has_images=has_images,
        )

    def _truncate(self, messages: int) -> None:
        blocks = self.totals[messages].blocks
        size = self._block_ends[blocks - 1] if blocks else 0
        dropped = sum(after.blocks > before.blocks for before, after in pairwise(self.totals[messages:]))
        del self.sent[len(self.sent) - dropped :]
        del self.totals[messages + 1 :], self._block_ends[blocks:], self._marker_offsets[blocks:], self._bytes[size:]
        self.outline.truncate(blocks)
        self._saved_hashes = {ahead: saved for ahead, saved in self._saved_hashes.items() if saved.offset <= size}
