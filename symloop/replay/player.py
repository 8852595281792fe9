"""A conversation without text, played through the real planner against the simulator's cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from symloop.cache import Marker, Miss, Outline, Plan, Planner, Policy, Purpose, WaitKind, learn
from symloop.models import BlockKind, Model
from symloop.replay.trace import Step
from symloop.simulator.prefix_cache import PrefixCache
from symloop.usage import Usage


class _Prefix(NamedTuple):
    """A block as the simulator knows it."""

    digest: int
    tokens: int
    position: int


class Prompt:
    """The current request, as the planner and the provider each see it. No two appended blocks are alike."""

    def __init__(self, model: Model, tools: Sequence[int], layers: Sequence[int]) -> None:
        self.model = model
        self.outline = Outline(model, {})
        self.prefixes: list[_Prefix] = []
        self.message_ends: list[int] = []
        """Where a provider can put a marker of its own."""
        self._head: list[tuple[BlockKind, int]] = [("tool", size) for size in tools]
        self._head += [("instructions", size) for size in layers]
        self._serials = count()
        self._add(self._head)

    def advance(self, step: Step) -> int:
        """Become the step's request, and return the tokens that it shares with the one before."""
        kept = len(self._head) + step.keep
        again = []
        if step.model_changed:
            # All requests are billed at one model's prices, but another model has another cache.
            self.outline.model = replace(self.model, id=f"{self.model.id}#{next(self._serials)}")
        if step.prefix_changed or step.model_changed:
            again, kept = [(block.kind, block.tokens) for block in self.outline.blocks[:kept]], 0
        self.outline.truncate(kept)
        del self.prefixes[kept:]
        while self.message_ends and self.message_ends[-1] >= kept:
            self.message_ends.pop()
        shared = self.prefixes[-1].tokens if kept else 0
        self._add([*again, *step.append])
        return shared

    def _add(self, blocks: Sequence[tuple[BlockKind, int]]) -> None:
        for kind, tokens in blocks:
            serial = next(self._serials)
            self.outline.add(kind, tokens, serial.to_bytes(8), markable=kind != "text" or tokens > 0)
            block = self.outline.blocks[-1]
            self.prefixes.append(_Prefix(serial, block.end, block.position))
            if block.markable or kind in ("user", "tool_result"):
                self.message_ends.append(block.index)


class Call(NamedTuple):
    at: float
    plan: Plan
    usage: Usage
    miss: Miss | None


class Learner:
    """One agent: a policy, and what it has learned across its conversations."""

    def __init__(self, policy: Policy, refresh: frozenset[WaitKind]) -> None:
        self.policy = policy
        self.refresh = refresh
        """The waits in which it can refresh."""
        self.learned: Any = None


class Player:
    """One conversation of an agent, which starts with a cold cache of its own."""

    def __init__(self, agent: Learner, prompt: Prompt) -> None:
        self.agent = agent
        self.prompt = prompt
        self.planner = Planner()
        self._cache = PrefixCache(prompt.model.rules)

    def send(
        self, now: float, purpose: Purpose = "step", pinned: Sequence[Marker] = (), lasting: int | None = None
    ) -> Call:
        agent, prompt = self.agent, self.prompt
        plan = self.planner.plan(
            prompt.outline,
            agent.policy,
            now=now,
            learned=agent.learned,
            pinned=pinned,
            refresh=agent.refresh,
            lasting=lasting,
            purpose=purpose,
        )
        markers: Any = plan.markers  # A plan's TTLs are all filled in.
        bill = self._cache.request(
            prompt.prefixes, markers, now, automatic=plan.automatic, boundaries=prompt.message_ends
        )
        usage = Usage(prompt.prefixes[-1].tokens, 0, bill.read, sum(bill.written.values()), bill.written)
        return Call(now, plan, usage, self.planner.record(prompt.outline, plan, usage, started_at=now))

    def wait(self, kind: WaitKind, since: float, until: float, pinned: Sequence[Marker] = ()) -> Iterator[Call]:
        """The refreshes sent between a reply and the next request. The policy is never told when that comes."""
        agent, planner = self.agent, self.planner
        planner.wait_began(kind, since)
        agent.learned = learn(agent.policy, agent.learned, planner.take_observations())
        while kind in agent.refresh and (due := planner.refresh_at()) is not None:
            now = max(since, due)
            if now >= until or not planner.wants_refresh(agent.policy, now=now, learned=agent.learned):
                return
            yield self.send(now, "refresh", pinned)
