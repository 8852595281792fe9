"""One conversation's cache decisions.

Theory of operation
-------------------

A provider keeps a prefix of a request only where a *marker* asks it to. The *entry* that it then keeps lives for a TTL
after its last use, and is read by a later request that starts with the same blocks and has a marker at most a few
blocks further on. The provider never says which entries it has. So the planner keeps a belief about them, and
corrects it from the tokens that each reply reports as read and written.

For each request, after `clear` has said what trimming takes out of it:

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

from symloop.cache.clearing import cleared_turns, decide_clearing, find_anchor, with_anchor, with_reader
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
from symloop.cache.trimming import Clearable, TrimPolicy
from symloop.cache.waiting import end_wait, is_worth_refreshing, refresh_time
from symloop.cache.waits import Observation, Opened, WaitBegan, WaitKind
from symloop.messages import Purpose
from symloop.usage import Usage

_MAX_OBSERVATIONS = 1000
# With fewer, the strategy needs them all: one to write, and one to keep the last entry in reach.
_SLOTS_FOR_AN_ANCHOR = 3


class Planner:
    """Places one conversation's markers, times its refreshes and explains its misses. `CacheDriver` calls it."""

    def __init__(self, state: PlannerState | None = None) -> None:
        self._state = state or PlannerState()
        self._has_opened = False
        self._learned_at_opening: Mapping[str, Any] | None = None
        self._observations: list[Observation] = []

    def snapshot(self, full: bool = False) -> dict[str, Any]:
        """The planner as JSON. Unless it is `full`, it leaves out the digests that earlier snapshots have."""
        return write_snapshot(self._state, full=full)

    @classmethod
    def restore(cls, snapshots: Iterable[Mapping[str, Any]]) -> Planner:
        """From snapshots, oldest first. What is missing or cannot be read may cost a miss, and never raises."""
        return cls(read_snapshots(snapshots))

    def clear(self, outline: Outline, policy: TrimPolicy, *, now: float) -> tuple[Clearable, ...]:
        """The blocks to replace with stubs before this request is planned. They are not offered again."""
        return decide_clearing(self._state, outline, policy, now)

    def expect_clearing(self) -> None:
        """Blocks were cleared after the last snapshot, so that is the cause if the next request misses."""
        self._state.was_cleared = True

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
        is_trimmed: bool = False,
        chance_of_next: float | None = None,
    ) -> Plan:
        """Place markers beside the caller's own. Blocks after the first `lasting` will not be sent again."""
        state, last = self._state, self._state.last
        callers = callers_markers(outline, pinned, pinned_automatic) if pinned or pinned_automatic else []
        lasting = len(outline) if lasting is None else lasting
        shared = state.digests.count_shared(outline)
        standing = min(shared, lasting)
        readable = standing if outline.settings == state.digests.settings else min(standing, outline.head_count)
        slots = outline.model.rules.slots - len(callers)
        wants_anchor = is_trimmed and purpose == "step" and slots >= _SLOTS_FOR_AN_ANCHOR
        anchor = find_anchor(state, outline, shared) if wants_anchor else None
        if self._learned_at_opening is not None:
            # This is a retry. What has been learned since includes its first attempt, which is no other conversation.
            learned = self._learned_at_opening
        layout = Layout(
            _outline=outline,
            _length=lasting,
            _scale=last.scale,
            _too_short_through=-1 if last.cached_tokens else min(last.last_marked, shared - 1),
            slots=slots if anchor is None else slots - 1,
            ttl=policy.ttl,
            tools_ttl=policy.tools_ttl,
            now=now,
            entries=tuple([entry for entry in state.entries if entry.index < readable and entry.expires_at > now]),
            can_refresh=refresh if policy.refreshes else frozenset(),
            pace=state.pace,
            learned=learned_by(policy, learned),
            chance_of_next=chance_of_next,
        )
        if purpose == "step":
            chosen = policy.strategy.place(layout, _markers_within(state.chosen, outline, standing))
        else:
            chosen = self._read_only_markers(layout, outline, standing, purpose) if policy.enabled else ()
        ours = check_placement(chosen, outline, policy, layout.slots)
        ours = ours if anchor is None else with_anchor(ours, anchor)
        if wants_anchor and state.was_cleared:
            ours = with_reader(ours, layout, slots)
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

    def open(self, outline: Outline, plan: Plan, now: float, learned: Mapping[str, Any] | None = None) -> None:
        """Take note of a conversation's first request, and of what was `learned` before it. Later calls do nothing."""
        if not (self._state.pace.steps or self._has_opened):
            digests = outline.shareable(plan.lasting)
            head = tuple([digest for index, digest in digests.items() if index < outline.head_count])
            self._observe(Opened(head=head, prompt=tuple(digests.values())[len(head) :], at=now))
            self._has_opened, self._learned_at_opening = True, None if learned is None else dict(learned)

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
        self.open(outline, plan, started_at)
        if ended := end_wait(state, outline, plan, started_at):
            self._observe(ended)
        state.cleared_turns, state.was_cleared = cleared_turns(state, outline, plan.shared), False
        self._learned_at_opening = None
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
        return refresh_time(self._state)

    def wants_refresh(self, policy: Policy, *, now: float, learned: Mapping[str, Any] | None = None) -> bool:
        """Whether to refresh now."""
        return is_worth_refreshing(self._state, policy, now=now, learned=learned)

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

    def _observe(self, observation: Observation) -> None:
        self._observations.append(observation)
        del self._observations[:-_MAX_OBSERVATIONS]


def _markers_within(markers: Sequence[Marker], outline: Outline, count: int) -> Markers:
    """Those on the first `count` blocks that can still carry one."""
    return tuple([marker for marker in markers if 0 <= marker.index < count and outline.blocks[marker.index].markable])
