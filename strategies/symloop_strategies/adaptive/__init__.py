"""The default strategy: markers, TTLs and refreshes chosen from prices and from the waits that an agent has seen.

Theory of operation
-------------------

Reading a cached prefix costs a small part of writing it again. Call the difference one *saving*. A refresh costs one
read and makes the entry live one TTL longer. The long TTL costs more on every token that is written. Whether either
pays depends only on how long the next wait lasts, so that is what is learned.

- **Waits** are counted in histograms of their length (`wait_histogram`), apart for tools and for people (`habits`).
  Nobody says when a conversation is over, so its last wait stays counted as unended.
- **Refreshes** (`refreshing`) go on for as long as they pay on waits in general, which at Claude Sonnet's prices is
  about 20 minutes for a person and 90 for a tool. They stop sooner or later where the agent's own waits clearly say so.
- **The TTL** (`ttl`) is the long one if, over the past waits of the agent and of this conversation, it would have
  gained more than its premium on this prompt.
- **Markers** go at the end of the request, then where they keep the live entry in reach, then on the tools and
  instructions, then where histories get rewound. The end is left unmarked where this agent's conversations almost
  never go on, as when each is one question.
- **Prefixes that conversations share** are recognised by their digests (`starts`), and get the TTL that would have
  been cheapest over the recent conversations.

All that is learned is a hint. A part of it that cannot be read counts as never learned.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from symloop.cache import (
    AUTOMATIC,
    REFRESH_MARGIN_S,
    Layout,
    Marker,
    Markers,
    Observation,
    Wait,
    WaitKind,
    ttl_seconds,
)
from symloop_strategies.adaptive.habits import Habits
from symloop_strategies.adaptive.refreshing import Refreshing
from symloop_strategies.adaptive.ttl import choose_ttl
from symloop_strategies.prefix import head_points

_KINDS: tuple[WaitKind, ...] = ("tool", "user")
# How long refreshing can be expected to keep an entry, when asking only whether it will ever be read.
_REFRESHED_LIFE_S = 3600


class Adaptive:
    """Markers, TTLs and keep-alives chosen from the model's prices and the waits that the agent has seen."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """The most valuable markers that fit, with their TTLs."""
        if not layout.slots or not layout.markable:
            return ()
        habits = Habits(layout.learned)
        ttl = layout.ttl or choose_ttl(layout, habits)
        points = (
            _write_points(layout) if layout.ttl or _will_be_read(layout, habits, ttl) else _read_points(layout, held)
        )
        shared = {} if layout.entries else habits.starts.shared_points(layout)
        ttls = dict.fromkeys(_fill_slots(layout, chain(islice(points, 1), shared, points)), ttl)
        for end, shared_ttl in shared.items():
            # What others will come for can outlive the rest. Nothing before it may have a shorter TTL.
            if not layout.ttl and shared_ttl != layout.rules.ttls[0]:
                ttls |= {index: shared_ttl for index in ttls if 0 <= index <= end}
        tools = range(len(layout.tools) if layout.tools_ttl else 0)
        return tuple([Marker(index, None if index in tools else ttl) for index, ttl in ttls.items()])

    def refresh(self, wait: Wait) -> bool:
        """Whether at least one more refresh is worth its price."""
        terms = Refreshing(wait.idle_s + REFRESH_MARGIN_S, wait.extends_s, wait.price / wait.saving)
        return terms.best_count(wait.kind, Habits(wait.learned).waits(wait.kind)) > 0

    def learn(self, learned: Any, observation: Observation) -> Any:
        """Count a wait, or a conversation's start."""
        return Habits(learned).with_observation(observation)


def _fill_slots(layout: Layout, points: Iterator[int]) -> list[int]:
    """As many of the points as there are slots."""
    indexes: list[int] = []
    for index in points:
        if index not in indexes:
            indexes.append(index)
            if len(indexes) == layout.slots:
                break
    return indexes


def _write_points(layout: Layout) -> Iterator[int]:
    """Where to mark a request that will be read again, the most valuable first."""
    last, tail = len(layout.blocks) - 1, layout.tail
    entry = layout.entries[-1].index if layout.entries else None
    # The provider's own marker can go where ours cannot, and where ours has no lookback it has one.
    no_lookback = layout.slots == 1 and layout.rules.lookback == 1
    if layout.needs_automatic or (no_lookback and tail and layout.can_be_automatic):
        yield AUTOMATIC
    elif tail:
        last = tail.index
        yield _within_reach(layout, entry, last) if layout.slots == 1 and entry is not None else last
    if entry is not None and not layout.finds(last, entry) and (reader := layout.reader_of(entry)):
        yield reader.index
    yield from head_points(layout)
    # Spare slots go where a history is rewound or forked: the last request, the user's last message, the tools.
    if entry is not None and layout.blocks[entry].markable:
        yield entry
    for start in (layout.turns[-1].index if layout.turns else 0, len(layout.tools)):
        if block := layout.markable_before(start):
            yield block.index


def _within_reach(layout: Layout, entry: int, tail: int) -> int:
    """One marker must both read and write, so it climbs no further than it looks back, unless that is under half."""
    reach = entry
    while reach < tail and layout.finds(reach + 1, entry):
        reach += 1
    block = layout.markable_before(reach + 1)
    return block.index if block and block.index >= entry and layout.tokens(tail) < 2 * layout.tokens(reach) else tail


def _read_points(layout: Layout, held: Markers) -> Iterator[int]:
    """Where to mark a request whose new messages will not be read again."""
    entry = layout.entries[-1].index if layout.entries else None
    if held and (entry is None or held[-1].index > entry):
        yield held[-1].index  # It seems to have expired, but forks of this conversation may be keeping it warm.
    if entry is not None:
        if reader := layout.reader_of(entry):
            yield reader.index
        elif layout.needs_automatic:
            yield AUTOMATIC
        yield from head_points(layout)


def _will_be_read(layout: Layout, habits: Habits, ttl: str) -> bool:
    if layout.chance_of_next is not None:
        return layout.chance_of_next >= _break_even(layout, layout.rules.ttls[0])
    if habits.was_read_lately(layout.pace.steps + 1):
        return True
    life_s = ttl_seconds(ttl)
    lifetimes_s = {kind: max(life_s, _REFRESHED_LIFE_S) if kind in layout.can_refresh else life_s for kind in _KINDS}
    # Judged as a short write: a long one is chosen only where it is worth more than that.
    return habits.chance_of_read(layout.pace.steps + 1, lifetimes_s) >= _break_even(layout, layout.rules.ttls[0])


def _break_even(layout: Layout, ttl: str) -> float:
    """The chance of a read at which a write pays for its premium."""
    rates = layout.rates
    return (rates.write_at(ttl) - rates.input) / max(1, rates.write_at(ttl) - rates.read)
