"""Which parts of a history a provider may have rejected. Nothing here does I/O or changes a session.

Providers seldom say exactly what they object to. So each kind of rejection has a series of guesses, ordered from the
one that loses least to the one that loses most. Each guess is a whole edit of the same history.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from symloop.errors import ErrorCause, ProviderError, Rejected
from symloop.messages import Block, Media, Message, Opaque, Text, ToolCall, ToolResult, portable_id
from symloop.runtime import stand_ins
from symloop.session import Replacement

T = TypeVar("T")
Guess = tuple[Replacement, ...]

# Text shorter than this is not what fills a window.
_HARMLESS_CHARS = 2000
_CHARS_PER_MEDIA = 6000
_MOST_GROUPS = 8
_BLAMES_THEIR_NUMBER = re.compile(r"\bmany\b|at most|more than|number of", re.IGNORECASE)


class _MediaPlace(NamedTuple):
    message: int
    block: int
    part: int
    media: Media


class Suspects:
    """A history under suspicion. The prompt at `task` is what the run is for, so no guess edits it."""

    def __init__(self, messages: Sequence[Message], *, task: int | None) -> None:
        self._messages, self._task = messages, task
        self._has_new_prompt = task == len(messages) - 1
        self._everything = [at for at in range(len(messages)) if at != task]
        self._replies = [at for at in self._everything if messages[at].role == "assistant"]
        self.newest = self._from(self._replies[-1] + 1 if self._replies else 0)
        """What has come since the last reply, and so was never in a request that was answered."""

    def guesses(self, error: ProviderError, *, is_repeat: bool, has_passed_before: bool) -> Iterator[Guess]:
        """The edits that may cure the error. Some can be empty, or the same as an earlier one.

        `is_repeat` says that the prompt before this one was rejected too, and `has_passed_before` that this model has
        taken the history up to the last reply. If it has, a new prompt is the likeliest cause the first time.
        """
        may_clear_all = is_repeat or not (self._has_new_prompt and has_passed_before)
        if error.cause is ErrorCause.OVERFLOW:
            yield from self._overflow()
            return
        match rejected := error.rejected:
            case Rejected(kind="image" | "document" | "media"):
                yield from self._media(rejected, blames_number=bool(_BLAMES_THEIR_NUMBER.search(str(error))))
            case Rejected(kind="filtered"):
                yield from self._filtered(may_clear_all)
            case Rejected(kind="thinking"):
                yield self.changed(self._replies, stand_ins.without_thinking)
                yield self.changed(self._replies, stand_ins.plain)
            case Rejected(kind="tool_call"):
                yield from self._tool_calls(rejected.call_ids)
            case Rejected():
                yield self.changed(self._replies[-1:], stand_ins.plain)
                yield self.changed(self._replies, stand_ins.plain)
            case None if self._has_new_prompt:
                # A reason that we do not know is most likely a setting. But the last run may have left the cause.
                yield self.changed(self._replies[-1:], stand_ins.plain)
                yield self.emptied(self.newest, stand_ins.NOT_ACCEPTED)
                yield from self._filtered(may_clear_all) if is_repeat else ()

    def changed(self, positions: Iterable[int], change: Callable[[Block], stand_ins.Blocks]) -> Guess:
        """The edit that applies `change` to every block of these messages."""
        return tuple(
            Replacement(at, index, blocks)
            for at in positions
            for index, block in enumerate(self._messages[at].blocks)
            # An opaque block in the user's role is a change of tools or instructions, which must stay in force.
            if not (isinstance(block, Opaque) and self._messages[at].role == "user")
            and (blocks := change(block)) != (block,)
        )

    def emptied(self, positions: Iterable[int], notice: Text) -> Guess:
        """The edit that leaves only a notice of what these messages said."""
        return self.changed(positions, partial(stand_ins.emptied, notice=notice))

    def after_refusals(self, count: int) -> Iterator[Guess]:
        """The edits that may stop a model refusing, after `count` earlier prompts in a row were refused too."""
        if count and self._replies:
            yield self.emptied(self._from(last_prompt(self._messages[: self._replies[-1]]) or 0), stand_ins.DECLINED)
        if count > 1:
            yield self.emptied(self._everything, stand_ins.DECLINED)

    def _from(self, position: int) -> list[int]:
        return [at for at in self._everything if at >= position]

    def _filtered(self, may_clear_all: bool) -> Iterator[Guess]:
        emptied = partial(self.emptied, notice=stand_ins.NOT_ACCEPTED)
        newest = emptied(self.newest)
        yield from map(tuple, _groups(newest))
        yield newest
        yield emptied(self._replies[-1:])
        yield emptied([*self._replies[-1:], *self.newest])
        if may_clear_all:
            yield from map(emptied, reversed(_groups(self._everything)))
        yield emptied(at for at in self._everything if self._messages[at].results)
        if may_clear_all:
            yield emptied(self._everything)

    def _tool_calls(self, call_ids: Sequence[str]) -> Iterator[Guess]:
        turns = [at for at in self._replies if self._messages[at].calls]
        named = [at for at in turns if any(portable_id(call.id) in call_ids for call in self._messages[at].calls)]
        for suspected in (named or turns[-1:], turns):
            yield self.changed([at + side for at in suspected for side in (0, 1)], stand_ins.in_words)

    def _media(self, rejected: Rejected, *, blames_number: bool) -> Iterator[Guess]:
        places = self._media_places(rejected.kind)
        older = [place for place in places if place.message not in self.newest]
        newest = places[len(older) :]
        digests = rejected.media_sha256
        named = [place for place in places if digests and hashlib.sha256(place.media.data).hexdigest() in digests]
        if named and named[-1].message not in self.newest and not blames_number:
            yield self._without(named)
        # Limits on number and size count all images together, and the model needs the newest most.
        yield from map(self._without, _oldest_parts(older))
        if blames_number:
            yield from map(self._without, _oldest_parts(places[:-1]))
        yield self._without(named)
        yield from map(self._without, _groups(newest))
        yield from map(self._without, (*_oldest_parts(places[:-1]), newest, places))

    def _overflow(self) -> Iterator[Guess]:
        sizes = [sum(map(_chars, message.blocks)) for message in self._messages]
        if self._has_new_prompt and sizes[-1] > max(8 * sum(sizes[:-1]), _HARMLESS_CHARS):
            return  # The history is too small a part of the request to matter.
        places = self._media_places("media")
        has_most_in_media = 2 * sum(_chars(place.media) for place in places) > sum(sizes)
        if has_most_in_media:
            yield from map(self._without, _oldest_parts(places[:-1]))
        # Changing only the newest messages keeps the cache.
        longest = max((len(result.text) for at in self.newest for result in self._messages[at].results), default=0)
        if sum(sizes[at] for at in self.newest) > _HARMLESS_CHARS:
            for max_chars in (longest // 4, longest // 16, longest // 64):
                yield self.changed(self.newest, partial(stand_ins.shortened, max_chars=max(max_chars, 200)))
        shortened = partial(stand_ins.shortened, max_chars=_HARMLESS_CHARS)
        yield self.changed(self._everything, shortened)
        if has_most_in_media:
            yield self._without(places)
        for replies in _oldest_parts(self._replies[1:]):
            yield self._left_out_before(replies[-1]) + self.changed(self._from(replies[-1]), shortened)
        yield self.emptied(self._everything, stand_ins.NO_ROOM) if sum(sizes) > _HARMLESS_CHARS else ()

    def _left_out_before(self, reply: int) -> Guess:
        """All before this reply goes, but for the task and the start of the first message, which may be a summary."""
        first = self._messages[0]
        left_out = self.changed([at for at in self._everything if 0 < at < reply], lambda _: ())
        if self._task == 0:
            return (*left_out, Replacement(0, len(first.blocks) - 1, _ending_in_notice(first.blocks[-1])))
        opening = Text(first.text[:_HARMLESS_CHARS].removesuffix(stand_ins.NO_ROOM.text).strip() or "...")
        rest_of_first = (Replacement(0, index) for index in range(1, len(first.blocks)))
        return (*left_out, Replacement(0, 0, _ending_in_notice(opening)), *rest_of_first)

    def _media_places(self, kind: str) -> list[_MediaPlace]:
        return [
            _MediaPlace(at, index, number, part)
            for at in self._everything
            for index, block in enumerate(self._messages[at].blocks)
            for number, part in enumerate(block.content if isinstance(block, ToolResult) else (block,))
            if isinstance(part, Media) and kind in ("media", "image" if part.is_image else "document")
        ]

    def _without(self, places: Sequence[_MediaPlace]) -> Guess:
        parts: dict[tuple[int, int], set[int]] = {}
        for place in places:
            parts.setdefault((place.message, place.block), set()).add(place.part)
        return tuple(
            Replacement(at, index, stand_ins.without_media(self._messages[at].blocks[index], numbers))
            for (at, index), numbers in parts.items()
        )


def last_prompt(messages: Sequence[Message]) -> int | None:
    """The position of the latest message that the user wrote."""
    for at in reversed(range(len(messages))):
        if (message := messages[at]).role == "user" and message.blocks and not (message.is_note or message.results):
            return at
    return None


def _ending_in_notice(block: Block) -> stand_ins.Blocks:
    return (block,) if block == stand_ins.NO_ROOM else (block, stand_ins.NO_ROOM)


def _groups(items: Sequence[T]) -> list[Sequence[T]]:
    """Each item by itself or, where they are many, runs of neighbours."""
    size = -(-len(items) // _MOST_GROUPS) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _oldest_parts(items: Sequence[T]) -> list[Sequence[T]]:
    """The older half, three quarters, and all. Each edit costs a cache write, so one large step beats many small."""
    counts = {-(-len(items) * quarters // 4) for quarters in (2, 3, 4)}
    return [items[:count] for count in sorted(counts) if count]


def _chars(block: Block) -> int:
    match block:
        case Text():
            return len(block.text)
        case Media():
            return max(_CHARS_PER_MEDIA, len(block.data) // 10)
        case ToolResult():
            return sum(map(_chars, block.content))
        case ToolCall():
            return len(block.arguments_json)
    return len(block.native)
