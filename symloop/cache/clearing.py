"""The planner's side of trimming: asking the policy, and keeping a marker where the next clearing will begin.

    [head][ stubs, from earlier clearings ][ old turns ][ the latest turns ]
                                          ^ anchor                         ^ the strategy's marker

The *anchor* is a marker at the end of the part that no clearing will change again. Each request renews its entry, so
the request after a clearing reads that far, and writes only the rest.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter

from symloop.cache.layout import Layout
from symloop.cache.markers import AUTOMATIC, Marker
from symloop.cache.outline import Block, Outline
from symloop.cache.state import PlannerState
from symloop.cache.trimming import STUB_TOKENS, Clearable, History, TrimPolicy
from symloop.cache.waits import rates_for
from symloop.errors import ConfigError

_INDEX = attrgetter("index")
# A provider that caches unasked does not say for how long. Taking it for cold too early would spoil a live cache.
_UNASKED_LIFE_S = 3600


def decide_clearing(state: PlannerState, outline: Outline, policy: TrimPolicy, now: float) -> tuple[Clearable, ...]:
    """What the policy wants cleared from this request, oldest first. The state takes it as done."""
    shared = state.digests.count_shared(outline)
    history = _history(state, outline, shared, now)
    if not history.clearable:
        return ()
    answer = policy.clear(history)
    try:
        chosen = set(answer)
    except TypeError:
        chosen = None
    if chosen is None or not chosen.issubset(history.clearable):
        name = type(policy).__name__
        raise ConfigError(f"{name}.clear() must return items of history.clearable, not {answer!r:.200}.")
    cleared = tuple(sorted(chosen))
    if cleared:
        state.cleared_turns = len(outline.tool_turn_starts) - cleared[-1].age
        state.was_cleared = state.was_cleared or cleared[0].index < shared  # Or else another change comes first.
    return cleared


def cleared_turns(state: PlannerState, outline: Outline, shared: int) -> int:
    """How many leading turns clearing is done with. A rewind or a summary takes back those that it changed."""
    standing = len(outline.tool_turn_starts) if state.was_cleared else bisect_left(outline.tool_turn_starts, shared)
    return max(0, min(state.cleared_turns, standing))


def find_anchor(state: PlannerState, outline: Outline, shared: int) -> int | None:
    """The block to keep a marker on: where a request ended before the first turn with something left to clear."""
    blocks = _not_yet_cleared(state, outline, shared)
    if not blocks:
        return None
    turn_start = outline.tool_turn_starts[bisect_right(outline.tool_turn_starts, blocks[0].index) - 1]
    for at in reversed(range(bisect_left(outline.markable, turn_start, key=_INDEX))):
        block = outline.markable[at]
        if block.index < outline.head_count:
            break
        if block.kind in ("user", "tool_result"):
            return block.index
    return None


def with_anchor(markers: list[Marker], anchor: int) -> list[Marker]:
    """These markers, which are in order, and the anchor with the TTL of the next. With no next it is of no use."""
    for at, marker in enumerate(markers):
        if marker.index == anchor:
            break
        if marker.index > anchor or marker.index == AUTOMATIC:
            return [*markers[:at], Marker(anchor, marker.ttl), *markers[at:]]
    return markers


def with_reader(markers: list[Marker], layout: Layout, slots: int) -> list[Marker]:
    """After a clearing the anchor has moved on, so one more marker may be needed to read the entry at the old one."""
    entry = layout.entries[-1] if layout.entries else None
    if entry is None or any(index >= 0 and layout.finds(index, entry.index) for index, _ in markers):
        return markers
    # A marker inside what is read adds nothing to this request, so it can give up its slot.
    kept = markers[1:] if len(markers) == slots and 0 <= markers[0].index < entry.index else markers
    return with_anchor(kept, entry.index) if len(kept) < slots and layout.blocks[entry.index].markable else markers


def _not_yet_cleared(state: PlannerState, outline: Outline, shared: int) -> Sequence[Block]:
    done = cleared_turns(state, outline, shared)
    if done == len(outline.tool_turn_starts):
        return ()
    blocks = outline.large_tool_blocks
    return blocks[bisect_left(blocks, outline.tool_turn_starts[done], key=_INDEX) :]


def _history(state: PlannerState, outline: Outline, shared: int, now: float) -> History:
    last, rules, turn_starts = state.last, outline.model.rules, outline.tool_turn_starts
    readable = shared if outline.settings == state.digests.settings else min(shared, outline.head_count)
    entries = [entry for entry in state.entries if entry.index < readable and entry.expires_at > now]
    cached_through = entries[-1].index if entries else -1
    caches_unasked = not rules.slots or (rules.implicit_writes and not state.placed)
    if caches_unasked and now - last.started_at < _UNASKED_LIFE_S:
        cached_through = readable - 1
    cached_end = outline.blocks[cached_through].end if cached_through >= 0 else 0
    clearable = []
    for block in _not_yet_cleared(state, outline, shared):
        if age := len(turn_starts) - bisect_right(turn_starts, block.index):
            saves_tokens = round((block.tokens - STUB_TOKENS) * last.scale)
            spoils_tokens = round(max(0, cached_end - block.end + block.tokens) * last.scale)
            clearable.append(Clearable(block.index, block.kind, age, saves_tokens, spoils_tokens))
    tokens = round(outline.blocks[-1].end * last.scale) if len(outline) else 0
    return History(
        clearable=tuple(clearable),
        cleared_turns=cleared_turns(state, outline, shared),
        tokens=tokens,
        rates=rates_for(outline.model, tokens),
        ttl=entries[-1].ttl if entries else None,
        idle_s=max(0.0, now - last.started_at) if state.pace.steps else 0.0,
    )
