"""Conversations without text, and what a strategy does with them against the simulator's cache."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from symloop.cache import (
    Block,
    CacheDriver,
    CachePolicy,
    Clearable,
    Learning,
    Marker,
    Markers,
    Miss,
    Notice,
    Planner,
    Purpose,
    TrimPolicy,
    WaitKind,
    as_trim_policy,
    resolve_policy,
)
from symloop.models import BlockKind, find_model
from symloop.replay.player import Call, Player
from symloop.replay.request import NamedBlock, TextlessRequest
from symloop.replay.trace import Step
from symloop.simulator.prefix_cache import PrefixCache
from symloop.usage import Usage

_NOTE_TOKENS = 20


class Request(NamedTuple):
    """The request before it, less its last `drop` blocks, followed by `append`."""

    append: tuple[tuple[BlockKind, int], ...]
    gap_s: float = 1.0
    drop: int = 0
    note: bool = False
    """Whether it ends in one more block, which is never sent again."""

    @property
    def after(self) -> WaitKind:
        """What was waited for before this request."""
        return "tool" if self.append[-1][0] == "tool_result" else "user"


@dataclass(frozen=True)
class Scenario:
    """One agent's conversations, which run side by side. Tools and layers are given as their sizes in tokens."""

    conversations: tuple[tuple[Request, ...], ...]
    model: str = "anthropic:claude-sonnet-5-6"
    tools: tuple[int, ...] = ()
    layers: tuple[int, ...] = ()
    pinned: Markers = ()
    """The caller's own markers."""
    ttl: str | None = None
    tools_ttl: str | None = None
    refresh: frozenset[WaitKind] = frozenset()

    @property
    def head(self) -> list[tuple[BlockKind, int]]:
        """The tools and layers, as blocks."""
        tools: list[tuple[BlockKind, int]] = [("tool", size) for size in self.tools]
        return tools + [("instructions", size) for size in self.layers]


class Played(NamedTuple):
    """One request as it was sent and billed."""

    conversation: int
    at: float
    purpose: Purpose
    blocks: tuple[Block, ...]
    markers: Markers
    """The caller's too."""
    automatic: str | None
    notices: tuple[Notice, ...]
    usage: Usage
    miss: Miss | None
    cleared: tuple[Clearable, ...] = ()
    """What trimming cleared just before it."""


def play(strategy: Any, scenario: Scenario, *, trim: bool | TrimPolicy = False) -> list[Played]:
    """Every request and refresh of the scenario, in order of time. Each conversation has a cache of its own."""
    asked = CachePolicy(strategy, ttl=scenario.ttl, tools_ttl=scenario.tools_ttl)
    policy, _ = resolve_policy(agent=asked).for_model(find_model(scenario.model))
    agent = CacheDriver(
        planner=Planner(), policy=policy, learning=Learning(), refreshable=scenario.refresh, trim=as_trim_policy(trim)
    )
    numbers = range(len(scenario.conversations))
    conversations = (_conversation(replace(agent, planner=Planner()), scenario, number) for number in numbers)
    return list(heapq.merge(*conversations, key=lambda played: played.at))


def _conversation(driver: CacheDriver, scenario: Scenario, number: int) -> Iterator[Played]:
    model, requests = find_model(scenario.model), scenario.conversations[number]
    current = TextlessRequest(model, [NamedBlock(kind, tokens, "head") for kind, tokens in scenario.head])
    player = Player(driver, current, PrefixCache(model.rules), pinned=scenario.pinned)

    def played(call: Call) -> Played:
        return Played(
            conversation=number,
            at=call.at,
            purpose=call.plan.purpose,
            blocks=tuple(current.outline.blocks),
            markers=call.plan.markers,
            automatic=call.plan.automatic,
            notices=call.plan.notices,
            usage=call.usage,
            miss=call.miss,
            cleared=call.cleared,
        )

    now, messages = 0.0, 0
    for request, following in zip(requests, (*requests[1:], None), strict=True):
        now += request.gap_s
        keep = max(0, messages - request.drop)
        messages = keep + len(request.append)
        current.advance(Step((*request.append, ("user", _NOTE_TOKENS)) if request.note else request.append, keep))
        yield played(player.step(now, lasting=current.outline.head_count + messages))
        current.advance(Step((), messages))
        until = now + following.gap_s if following else math.inf
        for due in player.wait(following.after if following else "user", now, until):
            if not (refresh := player.refresh(due)):
                break
            yield played(refresh)


def describe(scenario: Scenario) -> str:
    """The scenario as a failing check prints it."""
    lines = [f"model: {scenario.model}"]
    head = scenario.head
    settings = {
        "the caller's markers": ", ".join(map(_marker, scenario.pinned)),
        "ttl": scenario.ttl,
        "tools_ttl": scenario.tools_ttl,
        "can refresh in waits for": ", ".join(sorted(scenario.refresh)),
    }
    lines += [f"{name}: {value}" for name, value in settings.items() if value]
    for number, requests in enumerate(scenario.conversations, 1):
        lines.append(f"conversation {number}, as index:kind(tokens)")
        blocks, now = head, 0.0
        for request in requests:
            blocks = [*blocks[: max(len(head), len(blocks) - request.drop)], *request.append]
            now += request.gap_s
            listed = " ".join(f"{index}:{kind}({tokens})" for index, (kind, tokens) in enumerate(blocks))
            lines.append(f"  at {now:g} s: {listed}{' and a throw-away note' if request.note else ''}")
    return "\n".join(lines)


def _marker(marker: Marker) -> str:
    return f"{marker.ttl} on block {marker.index}"
