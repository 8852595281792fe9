"""The default strategy: markers, TTLs and refreshes chosen from prices and from the waits that an agent has seen.

Theory of operation
-------------------

Reading a cached prefix costs a small part of writing it again. Call the difference one *saving*. A refresh costs one
read and makes the entry live one TTL longer. The long TTL costs more on every token that is written. Whether either
pays depends only on how long the next wait lasts, so that is what is learned.

- **Waits** are counted in histograms of their length (`wait_histogram`), one for each kind of wait and each stage of
  a conversation (`habits`). Nobody says when a conversation is over, so its last wait stays counted as unended.
- **Refresh** while there is some later age at which to stop such that, of the past waits that lasted as long as this
  one has, those that ended by that age would have saved more than all of them would have paid in refreshes.
- **The TTL** is the long one if, over past waits, it would have gained more than its premium on this prompt. It is
  chosen only when most of the prompt must be written anyway, since raising a TTL writes everything again.
- **Markers** go at the end of the request, then where they keep the live entry in reach, then on the tools and
  instructions, then where histories get rewound. The end is left unmarked at a stage after which this agent's
  conversations almost never go on.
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
from symloop_strategies.adaptive.habits import Habits, own_waits
from symloop_strategies.prefix import head_points

_KINDS: tuple[WaitKind, ...] = ("tool", "user")
# How long refreshing can be expected to keep an entry, when asking only whether it will ever be read.
_REFRESHED_LIFE_S = 3600
# An agent's record is diluted by this many prefixes that never paused, and weighs as this many of a conversation's.
_QUIET_PREFIXES, _AGENT_PREFIXES = 2, 4
# The long TTL must promise this many times its premium, since the short one leaves the choice open at the next miss.
_MARGIN = 1.25


class Adaptive:
    """Markers, TTLs and keep-alives chosen from the model's prices and the waits that the agent has seen."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        if not layout.slots or not layout.markable:
            return ()
        habits = Habits(layout.learned)
        ttl = layout.ttl or _choose_ttl(layout, habits)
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
        expires_s = wait.idle_s + REFRESH_MARGIN_S
        waits = Habits(wait.learned).expected_of(wait.kind, wait.pace)
        return waits.best_lifetime_s(expires_s, wait.extends_s, wait.price / wait.saving) > expires_s

    def learn(self, learned: Any, observation: Observation) -> Any:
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


def _choose_ttl(layout: Layout, habits: Habits) -> str:
    """Chosen when most of the prompt has to be written anyway, since raising a TTL means writing it all again."""
    short, long = layout.rules.ttls[0], layout.tools_ttl or layout.rules.ttls[-1]
    entry = layout.entries[-1] if layout.entries else None
    total, live = layout.tokens(len(layout.blocks) - 1), layout.tokens(entry.index) if entry else 0
    if entry and entry.index >= layout.first_message and 2 * live > total:
        return min(entry.ttl, long, key=ttl_seconds)
    rates = layout.rates
    saving = rates.write_at(short) - rates.read
    if short == long or saving <= 0 or layout.chance_of_next is not None or not habits.pauses_are_known():
        return short
    premium = (rates.write_at(long) - rates.write_at(short)) * (total - live)
    if entry and entry.ttl != long:
        premium += (rates.write_at(long) - rates.read) * live
    gain = _gain_per_prefix(layout, habits, ttl_seconds(short), ttl_seconds(long), rates.read / saving)
    return long if gain * saving * total > _MARGIN * premium else short


def _gain_per_prefix(layout: Layout, habits: Habits, short_s: int, long_s: int, price: float) -> float:
    """What the long TTL would have gained over past waits, in reads, for each prefix that lived through them.

    A prefix lasts until its conversation ends, its history changes, or a wait outlasts even the long TTL.
    """
    gains, prefixes = [0.0, 0.0], [0.0, 0.0]
    for kind in _KINDS:
        expected = habits.expected(kind, layout.pace.steps)
        short, long = ((ttl_s, ttl_s - REFRESH_MARGIN_S, price) for ttl_s in (short_s, long_s))
        if kind in layout.can_refresh:
            short_life_s, long_life_s = expected.best_lifetime_s(*short), expected.best_lifetime_s(*long)
        else:
            short_life_s, long_life_s = short_s, long_s
        for whose, waits in enumerate((habits.of_agent(kind), own_waits(kind, layout.pace))):
            gains[whose] += waits.worth(*long, long_life_s) - waits.worth(*short, short_life_s)
            prefixes[whose] += waits.waits - waits.reads(long_life_s)
    agents = gains[0] / (prefixes[0] + _QUIET_PREFIXES)
    return (gains[1] + _AGENT_PREFIXES * agents) / (prefixes[1] + _AGENT_PREFIXES)
