"""One conversation's cache decisions.

Theory of operation
-------------------

A provider keeps a prefix of a request only where a *marker* asks it to. The *entry* that it then keeps lives for a TTL
after its last use, and is read by a later request that starts with the same blocks and has a marker at most a few
blocks further on. The provider never says which entries it has. So the planner keeps a belief about them, and
corrects it from the tokens that each reply reports as read and written.

For each request:

1. `plan` compares the request with the last one, keeps the entries that can still be read, shows them to the strategy
   in a `Layout`, and checks the markers that it gets back. It changes nothing, since the attempt may fail.
2. `record` takes the reply's usage, names the cause of a miss, and updates the belief.
3. `wait_began` starts the wait for a tool or a person. Shortly before the entry expires, at `refresh_at`,
   `wants_refresh` says whether to send the request again only to renew it.

Positions in a request are counted in blocks:

    last request   [tools][instructions][ m1 ][ m2 ][ m3 ]
                                                       ^ last_marked: the last block that it asked to have cached
    this request   [tools][instructions][ m1 ][ m2 ][ m3' ][ m4 ][ note ]
                   |---- head_count ----|
                   |------------ shared ------------|                     as in the last request
                   |------------------- lasting -----------------|        will be sent again

`standing` is the lesser of `shared` and `lasting`: earlier markers within it still mark the same prefix. `readable` is
the part whose entries can be read. It equals `standing`, unless an option that voids cached messages has changed.

Two rules hold throughout. A wrong belief may cost money, and never makes a request invalid. No call's work grows with
the history.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from symloop.cache.diagnosis import find_miss
from symloop.cache.entries import entries_after, expected_hit
from symloop.cache.last_request import cached_tokens
from symloop.cache.layout import Layout
from symloop.cache.markers import AUTOMATIC, Marker, Markers
from symloop.cache.misses import Cause, Miss
from symloop.cache.outline import Outline
from symloop.cache.placement import callers_markers, check_placement, cold_prefixes, join_markers, limit_notices
from symloop.cache.plan import Plan
from symloop.cache.policy import Policy, learned_by
from symloop.cache.snapshots import read_snapshots, write_snapshot
from symloop.cache.state import CurrentWait, PlannerState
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


class Planner:
    """Places one conversation's markers, times its refreshes and explains its misses. `CacheDriver` calls it."""

    def __init__(self, state: PlannerState | None = None) -> None:
        self._state = state or PlannerState()
        self._has_opened = False
        self._observations: list[Observation] = []

    def snapshot(self, full: bool = False) -> dict[str, Any]:
        """The planner as JSON. Unless it is `full`, it leaves out the digests that earlier snapshots have."""
        return write_snapshot(self._state, full=full)

    @classmethod
    def restore(cls, snapshots: Iterable[Mapping[str, Any]]) -> Planner:
        """From snapshots, oldest first. What is missing or cannot be read may cost a miss, and never raises."""
        return cls(read_snapshots(snapshots))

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
        state, last = self._state, self._state.last
        callers = callers_markers(outline, pinned, pinned_automatic) if pinned or pinned_automatic else []
        lasting = len(outline) if lasting is None else lasting
        shared = state.digests.count_shared(outline)
        standing = min(shared, lasting)
        readable = standing if outline.settings == state.digests.settings else min(standing, outline.head_count)
        layout = Layout(
            _outline=outline,
            _length=lasting,
            _scale=last.scale,
            _too_short_through=-1 if last.cached_tokens else min(last.last_marked, shared - 1),
            slots=outline.model.rules.slots - len(callers),
            ttl=policy.ttl,
            tools_ttl=policy.tools_ttl,
            now=now,
            entries=tuple([entry for entry in state.entries if entry.index < readable and entry.expires_at > now]),
            can_refresh=refresh if policy.refreshes else frozenset(),
            pace=state.pace,
            learned=learned_by(policy, learned),
        )
        if purpose == "step":
            chosen = policy.strategy.place(layout, _markers_within(state.chosen, outline, standing))
        else:
            chosen = self._read_only_markers(layout, outline, standing, purpose) if policy.enabled else ()
        ours = check_placement(chosen, outline, policy, layout.slots)
        notices = limit_notices(layout, outline, policy) if purpose == "step" else []
        markers = join_markers(callers, ours, outline, notices) if callers else ours.copy()
        automatic = markers.pop().ttl if markers and markers[-1].index == AUTOMATIC else None
        return Plan(
            markers=tuple(markers),
            automatic=automatic,
            notices=tuple(notices),
            cold_prefixes=cold_prefixes(layout, outline, markers),
            purpose=purpose,
            policy=policy,
            chosen=tuple(chosen),
            ours=tuple(ours),
            entries=layout.entries,
            shared=shared,
            lasting=lasting,
        )

    def open(self, outline: Outline, plan: Plan, now: float) -> None:
        """Take note of a conversation's first request. Any later call does nothing."""
        if not (self._state.pace.steps or self._has_opened):
            digests = outline.shareable(plan.lasting)
            head = tuple([digest for index, digest in digests.items() if index < outline.head_count])
            self._observe(Opened(head=head, prompt=tuple(digests.values())[len(head) :], at=now))
            self._has_opened = True

    def record(self, outline: Outline, plan: Plan, usage: Usage | None, *, started_at: float) -> Miss | None:
        """Take note of a request that succeeded, and say why if it read less than it should have."""
        state, markers = self._state, plan.marked(outline)
        hit = expected_hit(outline, plan.entries, markers, has_automatic=bool(plan.automatic), now=started_at)
        miss = find_miss(state, outline, plan, usage, hit=hit, now=started_at) if usage and state.pace.steps else None
        if cached_tokens(usage) == 0:
            state.entries = ()
        elif miss and miss.cause is Cause.PROVIDER:  # It has lost this entry, so the others are in doubt too.
            state.entries = entries_after((), markers, hit=None, now=started_at)
        else:
            state.entries = entries_after(plan.entries, markers, hit=hit, now=started_at)
        if plan.purpose == "refresh":
            state.may_refresh = state.may_refresh and miss is None
            if wait := state.wait:
                pico = (usage and outline.model.cost(usage)) or state.last.refresh_pico
                state.wait = wait._replace(refreshes=wait.refreshes + 1, spent_pico=wait.spent_pico + pico)
            return miss
        self._end_wait(outline, plan, started_at)
        state.digests.update(outline, plan.shared)
        state.last = state.last.followed_by(outline, plan, usage, started_at=started_at)
        state.may_refresh = plan.policy.refreshes
        state.chosen, state.placed = tuple(sorted(plan.chosen)), plan.ours
        return miss

    def wait_began(self, kind: WaitKind, now: float) -> None:
        """The reply is in, and the next request depends on a tool or on a person."""
        state, before = self._state, self._state.wait
        _, refreshes, spent_pico, involved_user = before or CurrentWait(kind)
        state.wait = CurrentWait(kind, refreshes, spent_pico, involved_user or kind == "user")
        if state.pace.steps and (before is None or state.wait.involved_user != involved_user):
            self._observe(WaitBegan(kind, state.last.tokens, state.pace))

    def refresh_at(self) -> float | None:
        """When the entry that the last request left would have to be refreshed; None if it never will be."""
        state = self._state
        if not (state.may_refresh and state.wait and state.entries):
            return None
        due = state.entries[-1].expires_at - REFRESH_MARGIN_S
        return due if due - state.last.started_at <= IDLE_LIMIT_S else None

    def wants_refresh(self, policy: Policy, *, now: float, learned: Mapping[str, Any] | None = None) -> bool:
        """Whether to refresh now. One wait's refreshes never cost more than the rewrite that they would avoid."""
        state, last, wait = self._state, self._state.last, self._state.wait
        if not (wait and policy.refreshes and self.refresh_at() is not None and now < state.entries[-1].expires_at):
            return False
        price = max(last.refresh_pico, wait.spent_pico // max(1, wait.refreshes))
        if not last.saving_pico or wait.spent_pico + price > last.saving_pico:
            return False
        decide = getattr(policy.strategy, "refresh", None)
        if decide is None:
            return wait.kind == "tool" or wait.refreshes < _USER_REFRESHES
        question = Wait(
            kind=wait.kind,
            idle_s=now - last.started_at,
            refreshes=wait.refreshes,
            extends_s=ttl_seconds(state.entries[-1].ttl) - REFRESH_MARGIN_S,
            price=price,
            saving=last.saving_pico,
            tokens=last.tokens,
            pace=state.pace,
            learned=learned_by(policy, learned),
        )
        return bool(decide(question))

    def take_observations(self) -> list[Observation]:
        """What has happened since the last call, for a strategy to learn from."""
        taken, self._observations = self._observations, []
        return taken

    def _read_only_markers(self, layout: Layout, outline: Outline, standing: int, purpose: Purpose) -> Markers:
        """For a summary or a refresh: markers that read what is there and write nothing new."""
        last, placed = self._state.last, self._state.placed
        markers: Markers = ()
        if purpose == "summary":
            for index, ttl, _ in layout.entries[-1:]:
                if reader := layout.reader_of(index):
                    markers = (Marker(reader.index, ttl),)
                elif layout.rules.automatic:  # Only the provider's marker reaches it, at the price of a small write.
                    markers = (Marker(AUTOMATIC, ttl),)
        elif len(outline) == last.lasting == standing:
            markers = placed
        else:
            # The provider's own marker would land on whatever has been added.
            markers = tuple(Marker(last.last_marked if index == AUTOMATIC else index, ttl) for index, ttl in placed)
            markers = _markers_within(list(dict.fromkeys(markers)), outline, standing)
        return markers[-layout.slots :] if layout.slots else ()

    def _end_wait(self, outline: Outline, plan: Plan, now: float) -> None:
        state, last, (steps, turns, pauses) = self._state, self._state.last, self._state.pace
        self.open(outline, plan, now)
        if steps and state.wait:
            kind: WaitKind = "user" if state.wait.involved_user else "tool"
            gap_s, ttls = max(0.0, now - last.started_at), outline.model.rules.ttls
            repeated = self._fraction_repeated(outline, plan)
            self._observe(WaitEnded(kind, last.tokens, state.pace, gap_s, repeated))
            turns += kind == "user"
            if repeated < 1 or (ttls and gap_s >= ttl_seconds(ttls[0])):
                pauses = (*pauses, Pause(kind, round(gap_s), repeated))[-_MAX_PAUSES:]
        state.pace, state.wait = Pace(steps + 1, turns, pauses), None

    def _fraction_repeated(self, outline: Outline, plan: Plan) -> float:
        """How much of the last request this one starts with."""
        last = self._state.last
        if outline.settings != self._state.digests.settings or not plan.shared:
            return 0.0
        if plan.shared >= last.lasting:
            return 1.0
        return min(1.0, round(outline.blocks[plan.shared - 1].end * last.scale / max(1, last.tokens), 2))

    def _observe(self, observation: Observation) -> None:
        self._observations.append(observation)
        del self._observations[:-_MAX_OBSERVATIONS]


def _markers_within(markers: Sequence[Marker], outline: Outline, count: int) -> Markers:
    """Those on the first `count` blocks that can still carry one."""
    return tuple([marker for marker in markers if 0 <= marker.index < count and outline.blocks[marker.index].markable])
