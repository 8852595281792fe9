"""The cache markers that a caller has written on tools, instructions or the prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from symloop.cache import Marker, Markers
from symloop.conversation.encoded import EncodedRequest
from symloop.messages import Message


class MarkedPrompt(NamedTuple):
    """A prompt with markers of the caller's: each a block's index in the prompt, and a TTL."""

    position: int
    message: Message
    marks: Sequence[tuple[int, str]]


def pinned_markers(
    encoded: EncodedRequest, on_head: Markers, prompt: MarkedPrompt | None, *, is_first_choice: bool
) -> Markers:
    """The caller's markers in this request. A fallback model gets only those that its rules allow."""
    pinned, totals = on_head, encoded.totals
    # After a summary, the prompt is no longer there.
    if prompt and prompt.position + 1 < len(totals) and totals[prompt.position + 1].message is prompt.message:
        pinned += tuple(Marker(totals[prompt.position].blocks + index, ttl) for index, ttl in prompt.marks)
    if is_first_choice:
        return pinned
    blocks, ttls = encoded.outline.blocks, encoded.wire.model.rules.ttls
    return tuple(marker for marker in pinned if marker.ttl in ttls and blocks[marker.index].markable)
