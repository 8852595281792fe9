"""One conversation's cache decisions.

- `plan` changes nothing, since the attempt may fail. `record` moves the planner on.
- What it remembers is a belief about the provider's cache. A wrong one may cost money, never validity.
- No call's work grows with the history.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from symloop.cache.aftermath import Sent, cached_tokens, entries_after, expected_hit, sent_by
from symloop.cache.layout import Entry, Layout
from symloop.cache.markers import AUTOMATIC, Marker, Markers
from symloop.cache.misses import Cause, Miss, what_changed
from symloop.cache.outline import Outline
from symloop.cache.plan import Plan, callers_markers, checked, cold_prefixes, joined, limits
from symloop.cache.policy import Policy, known_to
from symloop.cache.trail import Trail
from symloop.cache.waits import (
    IDLE_LIMIT_S,
    REFRESH_MARGIN_S,
    Observation,
    Opened,
    Pace,
    Pause,
    Wait,
    WaitBegan,
    WaitEnded,
    WaitKind,
)
from symloop.messages import Purpose
from symloop.models import ttl_seconds
from symloop.usage import Usage

_MAX_PAUSES = 24
_MAX_OBSERVATIONS = 1000
# For a strategy with no `refresh` of its own. A tool nearly always returns, and a person often does not.
_USER_REFRESHES = 4
# Providers count the same prefix a few tokens differently from one request to the next.
_READ_SLACK = 16


class _Waiting(NamedTuple):
    kind: WaitKind
    refreshes: int = 0
    spent: int = 0
    on_person: bool = False
    """Whether any of it was spent on a person, as when a tool runs after its approval."""


class Planner:
    def __init__(self) -> None:
        self._trail = Trail()
        self._sent = Sent()
        self._held: Markers = ()
        self._ours: Markers = ()
        self._entries: tuple[Entry, ...] = ()
        self._pace = Pace()
        self._waiting: _Waiting | None = None
        self._refreshable = False
        self._has_opened = False
        self._observations: list[Observation] = []

    def plan(
        self,
        outline: Outline,
        policy: Policy,
        *,
        now: float,
        learned: Mapping[str, Any] | None = None,
        pinned: Sequence[Marker] = (),
        pinned_automatic: str | None = None,
        refresh: frozenset[WaitKind] = frozenset(),
        lasting: int | None = None,
        purpose: Purpose = "step",
    ) -> Plan:
        """Place markers beside the caller's own. Blocks after the first `lasting` will not be sent again."""
        callers = callers_markers(outline, pinned, pinned_automatic) if pinned or pinned_automatic else []
        lasting = len(outline) if lasting is None else lasting
        shared, sent = self._trail.shared(outline), self._sent
        standing = min(shared, lasting)
        readable = standing if outline.settings == self._trail.settings else min(standing, outline.head_count)
        layout = Layout(
            outline,
            lasting,
            sent.scale,
            -1 if sent.cached else min(sent.through, shared - 1),
            outline.model.rules.slots - len(callers),
            policy.ttl,
            policy.tools_ttl,
            now,
            tuple([entry for entry in self._entries if entry.index < readable and entry.expires_at > now]),
            refresh if policy.refreshes else frozenset(),
            self._pace,
            known_to(policy, learned),
        )
        if purpose == "step":
            chosen = policy.strategy.place(layout, _standing(self._held, outline, standing))
        else:
            chosen = self._reading(layout, outline, standing, purpose) if policy.enabled else ()
        ours = checked(chosen, outline, policy, layout.slots)
        notices = limits(layout, outline, policy) if purpose == "step" else []
        markers = joined(callers, ours, outline, notices) if callers else ours.copy()
        automatic = markers.pop().ttl if markers and markers[-1].index == AUTOMATIC else None
        return Plan(
            tuple(markers),
            automatic,
            tuple(notices),
            cold_prefixes(layout, outline, markers),
            purpose,
            policy,
            tuple(chosen),
            tuple(ours),
            layout.entries,
            shared,
            lasting,
        )

    def open(self, outline: Outline, plan: Plan, now: float) -> None:
        """Take note of a first request. Done before it is sent, this tells runs that start with it of each other."""
        if not (self._pace.steps or self._has_opened):
            digests = outline.shareable(plan.lasting)
            head = tuple([digest for index, digest in digests.items() if index < outline.head_count])
            self._observe(Opened(head, tuple(digests.values())[len(head) :], now))
            self._has_opened = True

    def record(self, outline: Outline, plan: Plan, usage: Usage | None, *, started_at: float) -> Miss | None:
        """Take note of a request that succeeded, and say why if it read less than it should have."""
        marked = plan.marked(outline)
        hit = expected_hit(outline, plan, marked, started_at)
        miss = self._miss(outline, plan, marked, hit, usage, started_at) if usage and self._pace.steps else None
        cached = cached_tokens(usage)
        self._entries = () if cached == 0 else entries_after(plan, marked, hit, miss, started_at)
        if plan.purpose == "refresh":
            self._refreshable = self._refreshable and miss is None
            if waiting := self._waiting:
                price = (usage and outline.model.cost(usage)) or self._sent.refresh_price
                self._waiting = waiting._replace(refreshes=waiting.refreshes + 1, spent=waiting.spent + price)
            return miss
        self._end_wait(outline, plan, started_at)
        self._trail.follow(outline, plan.shared)
        self._sent = sent_by(outline, plan, marked, usage, self._sent.scale, started_at)
        self._refreshable = plan.policy.refreshes
        self._held, self._ours = tuple(sorted(plan.chosen)), plan.ours
        return miss

    def wait_began(self, kind: WaitKind, now: float) -> None:
        """The reply is in, and the next request depends on a tool or on a person."""
        before = self._waiting
        _, refreshes, spent, on_person = before or _Waiting(kind)
        self._waiting = _Waiting(kind, refreshes, spent, on_person or kind == "user")
        if self._pace.steps and (before is None or self._waiting.on_person != on_person):
            self._observe(WaitBegan(kind, self._sent.tokens, self._pace))

    def refresh_at(self) -> float | None:
        """When the entry that the last request left would have to be refreshed; None if it never will be."""
        if not (self._refreshable and self._waiting and self._entries):
            return None
        due = self._entries[-1].expires_at - REFRESH_MARGIN_S
        return due if due - self._sent.started_at <= IDLE_LIMIT_S else None

    def wants_refresh(self, policy: Policy, *, now: float, learned: Mapping[str, Any] | None = None) -> bool:
        sent, waiting = self._sent, self._waiting
        if not (waiting and policy.refreshes and self.refresh_at() is not None and now < self._entries[-1].expires_at):
            return False
        price = max(sent.refresh_price, waiting.spent // max(1, waiting.refreshes))
        if not sent.saving or waiting.spent + price > sent.saving:
            return False
        decide = getattr(policy.strategy, "refresh", None)
        if decide is None:
            return waiting.kind == "tool" or waiting.refreshes < _USER_REFRESHES
        idle_s, extends_s = now - sent.started_at, ttl_seconds(self._entries[-1].ttl) - REFRESH_MARGIN_S
        known = known_to(policy, learned)
        wait = Wait(
            waiting.kind, idle_s, waiting.refreshes, extends_s, price, sent.saving, sent.tokens, self._pace, known
        )
        return bool(decide(wait))

    def take_observations(self) -> list[Observation]:
        taken, self._observations = self._observations, []
        return taken

    def snapshot(self, full: bool = False) -> dict[str, Any]:
        """The planner as JSON. Unless it is `full`, it leaves out the digests that earlier snapshots hold."""
        return {
            "trail": self._trail.snapshot(full),
            "sent": self._sent,
            "held": self._held,
            "ours": self._ours,
            "entries": self._entries,
            "pace": self._pace,
            "waiting": self._waiting,
            "refreshable": self._refreshable,
        }

    @classmethod
    def restore(cls, snapshots: Iterable[Mapping[str, Any]]) -> Planner:
        """From snapshots, oldest first. Without the earlier ones, it can say less about what has changed."""
        planner, saved = cls(), None
        for saved in snapshots:
            planner._trail.restore(saved["trail"])
        if saved:
            steps, turns, pauses = saved["pace"]
            planner._sent = Sent(*saved["sent"])
            planner._held = tuple(Marker(*marker) for marker in saved["held"])
            planner._ours = tuple(Marker(*marker) for marker in saved["ours"])
            planner._entries = tuple(Entry(*entry) for entry in saved["entries"])
            planner._pace = Pace(steps, turns, tuple(Pause(*pause) for pause in pauses))
            planner._waiting = saved["waiting"] and _Waiting(*saved["waiting"])
            planner._refreshable = saved["refreshable"]
        return planner

    def _reading(self, layout: Layout, outline: Outline, standing: int, purpose: Purpose) -> Markers:
        """Markers that read what is there and write nothing new."""
        markers: Markers = ()
        if purpose == "summary":
            for index, ttl, _ in layout.entries[-1:]:
                # Where only the provider's marker can reach the entry, a small write is the price of the read.
                reader = layout.reader_of(index)
                markers = (
                    (Marker(reader.index if reader else AUTOMATIC, ttl),) if reader or layout.rules.automatic else ()
                )
        elif len(outline) == self._sent.lasting == standing:
            markers = self._ours
        else:
            # The provider's own marker would land on whatever has been added.
            markers = tuple(Marker(self._sent.through if at == AUTOMATIC else at, ttl) for at, ttl in self._ours)
            markers = _standing(list(dict.fromkeys(markers)), outline, standing)
        return markers[-layout.slots :] if layout.slots else ()

    def _miss(
        self, outline: Outline, plan: Plan, marked: Markers, hit: Entry | None, usage: Usage, now: float
    ) -> Miss | None:
        sent, model, read = self._sent, outline.model, usage.cache_read_tokens
        managed = plan.policy.enabled and not model.rules.slots
        if read is None or sent.through < 0 or not (marked or managed):
            return None
        tokens = min(sent.cached or sent.marked, usage.input_tokens) - read
        if tokens <= (_READ_SLACK if read else 0):
            return None
        if change := what_changed(self._trail, outline, plan.shared, sent.through):
            cause, detail = change
            if sent.summary and cause is Cause.MESSAGE_CHANGED:
                cause, detail = Cause.COMPACTED, "the history was replaced by its summary"
        elif managed or (read > tokens and not sent.reported):
            return None  # Nothing is promised about a managed cache, and an estimate is no proof of a small loss.
        else:
            cause, detail = self._why_unread(outline, marked, hit, now)
        if model.prices is None:
            return Miss(cause, detail, tokens, None)
        rates = model.prices.rates(usage.input_tokens, usage.surcharges)
        written = min(tokens, usage.cache_write_tokens or 0)
        paid = written * rates.write_at(marked[-1].ttl if marked else None) + (tokens - written) * rates.input
        return Miss(cause, detail, tokens, paid - tokens * rates.read)

    def _why_unread(self, outline: Outline, marked: Markers, hit: Entry | None, now: float) -> tuple[Cause, str]:
        rules = outline.model.rules
        if not self._entries:
            size = self._sent.marked
            if rules.min_tokens is None or size < rules.min_tokens * 1.25:
                minimum = f"{rules.min_tokens:,}" if rules.min_tokens else "not known"
                return Cause.UNDER_MINIMUM, f"the marked prefix was about {size:,} tokens, and the minimum is {minimum}"
            return Cause.PROVIDER, "the provider cached nothing of the last request"
        entry = self._entries[-1]
        if now >= entry.expires_at:
            return Cause.EXPIRED, f"unused for {now - entry.used_at:,.0f} s, with a TTL of {entry.ttl}"
        beyond = [ttl for index, ttl in marked if index >= entry.index]
        if beyond and all(ttl_seconds(ttl) > ttl_seconds(entry.ttl) for ttl in beyond):
            return Cause.TTL_RAISED, f"the {entry.ttl} entry was written again for {beyond[0]}"
        if hit is None or hit.index < entry.index:
            return Cause.BEYOND_LOOKBACK, f"no marker looks back as far as the entry at block {entry.index + 1}"
        return Cause.PROVIDER, "the entry was live and in reach, and the provider did not serve it"

    def _end_wait(self, outline: Outline, plan: Plan, now: float) -> None:
        sent, (steps, turns, pauses) = self._sent, self._pace
        self.open(outline, plan, now)
        if steps and self._waiting:
            kind: WaitKind = "user" if self._waiting.on_person else "tool"
            gap_s, ttls = max(0.0, now - sent.started_at), outline.model.rules.ttls
            shared = 1.0
            if outline.settings != self._trail.settings or not plan.shared:
                shared = 0.0
            elif plan.shared < sent.lasting:
                shared = min(1.0, round(outline.blocks[plan.shared - 1].end * sent.scale / max(1, sent.tokens), 2))
            self._observe(WaitEnded(kind, sent.tokens, self._pace, gap_s, shared))
            turns += kind == "user"
            if shared < 1 or (ttls and gap_s >= ttl_seconds(ttls[0])):
                pauses = (*pauses, Pause(kind, round(gap_s), shared))[-_MAX_PAUSES:]
        self._pace, self._waiting = Pace(steps + 1, turns, pauses), None

    def _observe(self, observation: Observation) -> None:
        self._observations.append(observation)
        del self._observations[:-_MAX_OBSERVATIONS]


def _standing(markers: Sequence[Marker], outline: Outline, count: int) -> Markers:
    return tuple([marker for marker in markers if 0 <= marker.index < count and outline.blocks[marker.index].markable])
