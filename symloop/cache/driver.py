"""The order in which a planner is called. Live calls and replay both go through here, so they cannot drift apart.

For each step: `clear` if the run is trimmed, then `plan`, then `record` once it has succeeded, then `wait`. While the
wait lasts, `refresh_at` says when to ask `wants_refresh`. A refresh is planned and recorded like any other request, but
no new wait begins after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symloop.cache.markers import Marker
from symloop.cache.misses import Miss
from symloop.cache.outline import Outline
from symloop.cache.plan import Plan
from symloop.cache.planner import Planner
from symloop.cache.policy import Policy, learn
from symloop.cache.trimming import Clearable, TrimPolicy
from symloop.cache.waits import Observation, WaitKind
from symloop.messages import Purpose
from symloop.usage import Usage


class Learning:
    """What strategies have learned from all of one agent's conversations."""

    def __init__(self, learned: dict[str, Any] | None = None) -> None:
        self.learned = {} if learned is None else learned
        """Each strategy's own JSON value, by the strategy's name."""

    def observe(self, policy: Policy, observations: Sequence[Observation]) -> None:
        """Let the policy's strategy learn from what a conversation has just seen."""
        self.learned.update(learn(policy, self.learned, observations))


@dataclass(slots=True, kw_only=True)
class CacheDriver:
    """One conversation's planner, with the policy that applies to it now. It does no I/O and reads no clock."""

    planner: Planner
    policy: Policy
    learning: Learning
    refreshable: frozenset[WaitKind] = frozenset()
    """The waits during which the caller is able to send a refresh."""
    trim: TrimPolicy | None = None
    chance_of_next: float | None = None
    """The chance that the conversation promptly sends another request, where the caller knows it."""

    def clear(self, outline: Outline, now: float) -> tuple[Clearable, ...]:
        """The blocks that the caller must now replace with stubs, oldest first. It is usually none."""
        return self.planner.clear(outline, self.trim, now=now) if self.trim else ()

    def plan(
        self,
        outline: Outline,
        *,
        now: float,
        purpose: Purpose = "step",
        pinned: Sequence[Marker] = (),
        pinned_automatic: str | None = None,
        lasting: int | None = None,
    ) -> Plan:
        """Place markers beside the caller's `pinned` ones. Blocks after the first `lasting` will not be sent again."""
        plan = self.planner.plan(
            outline,
            self.policy,
            now=now,
            learned=self.learning.learned,
            pinned=pinned,
            pinned_automatic=pinned_automatic,
            refresh=self.refreshable,
            lasting=lasting,
            purpose="step" if purpose == "closing" else purpose,
            is_trimmed=self.trim is not None,
            chance_of_next=self.chance_of_next,
        )
        if not plan.entries:
            # Told before the request is sent, conversations that start together learn that they share a prefix.
            self.planner.open(outline, plan, now, self.learning.learned)
            self._learn()
        return plan

    def record(self, outline: Outline, plan: Plan, usage: Usage | None, *, started_at: float) -> Miss | None:
        """Take note of a request that succeeded, and say why if it read less than it should have."""
        miss = self.planner.record(outline, plan, usage, started_at=started_at)
        self._learn()
        return miss

    def wait(self, kind: WaitKind, now: float) -> None:
        """The reply is in, and the next request depends on a tool or on a person."""
        self.planner.wait_began(kind, now)
        self._learn()

    def refresh_at(self, kind: WaitKind) -> float | None:
        """When to ask `wants_refresh` during this kind of wait, or None if no refresh will be sent."""
        return self.planner.refresh_at() if kind in self.refreshable else None

    def wants_refresh(self, now: float) -> bool:
        """Whether keeping the entry alive for one more TTL is worth its price."""
        return self.planner.wants_refresh(self.policy, now=now, learned=self.learning.learned)

    def _learn(self) -> None:
        observations = self.planner.take_observations()
        if observations and hasattr(self.policy.strategy, "learn"):
            self.learning.observe(self.policy, observations)
