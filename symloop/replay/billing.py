"""Billing recorded traffic under several policies, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from symloop.cache import CacheDriver, CachePolicy, Cause, Learning, Planner, Policy, WaitKind, resolve_policy
from symloop.errors import ConfigError
from symloop.models import Model, Prices, find_model
from symloop.money import to_usd
from symloop.replay.player import Call, Player, TextlessRequest
from symloop.replay.trace import Conversation, TraceError
from symloop.usage import Usage

# Long enough that nothing one conversation did could have served the next.
_BETWEEN_CONVERSATIONS_S = 86_400


@dataclass(slots=True)
class Tokens:
    """The input of some requests."""

    requests: int = 0
    read: int = 0
    written: int = 0
    uncached: int = 0

    def add(self, usage: Usage) -> None:
        self.requests += 1
        self.read += usage.cache_read_tokens or 0
        self.written += usage.cache_write_tokens or 0
        self.uncached += usage.uncached_tokens


@dataclass(slots=True)
class Misses:
    count: int = 0
    tokens: int = 0
    pico: int = 0


@dataclass(slots=True)
class Bill:
    """One policy's input bill."""

    pico: int = 0
    """Refreshes included."""
    refreshes: int = 0
    refresh_pico: int = 0
    steps: list[Tokens] = field(default_factory=list)
    """The first requests of all conversations together, then the second ones, and so on."""
    misses: dict[Cause, Misses] = field(default_factory=dict)

    def add(self, call: Call, number: int, prices: Prices) -> None:
        pico = prices.cost(call.usage)
        self.pico += pico
        if call.plan.purpose == "refresh":
            self.refreshes += 1
            self.refresh_pico += pico
        else:
            if number == len(self.steps):
                self.steps.append(Tokens())
            self.steps[number].add(call.usage)
        if miss := call.miss:
            misses = self.misses.setdefault(miss.cause, Misses())
            misses.count += 1
            misses.tokens += miss.tokens
            misses.pico += miss.pico or 0


@dataclass(slots=True)
class Replay:
    model: str
    closed: bool
    bills: dict[str, Bill]
    conversations: int = 0
    requests: int = 0
    ideal_pico: int = 0
    """If each request read all that it shares with the one before, and wrote the rest at the shortest TTL."""

    def over_ideal(self, name: str) -> float:
        return self.bills[name].pico / self.ideal_pico if self.ideal_pico else 1.0

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "closed": self.closed,
            "conversations": self.conversations,
            "requests": self.requests,
            "ideal_usd": float(to_usd(self.ideal_pico)),
            "strategies": {
                name: {
                    "input_usd": float(to_usd(bill.pico)),
                    "over_ideal": round(self.over_ideal(name), 4),
                    "refreshes": bill.refreshes,
                    "refresh_usd": float(to_usd(bill.refresh_pico)),
                    "read_tokens": sum(step.read for step in bill.steps),
                    "written_tokens": sum(step.written for step in bill.steps),
                    "uncached_tokens": sum(step.uncached for step in bill.steps),
                    "misses": {
                        cause.value: {"count": misses.count, "tokens": misses.tokens, "usd": float(to_usd(misses.pico))}
                        for cause, misses in bill.misses.items()
                    },
                }
                for name, bill in self.bills.items()
            },
        }


def replay(
    conversations: Iterable[Conversation | Mapping[str, Any]],
    model: str,
    strategies: Iterable[str] | Mapping[str, Any] = (),
    *,
    closed: bool = False,
) -> Replay:
    """Bill the conversations' input at `model`'s prices and under its rules.

    `strategies` are "NAME" or "NAME:TTL", or a mapping from labels to anything that `cache=` takes; by default, the
    built-in ones that the model can run. When `closed`, nothing is refreshed while a person is waited for.
    """
    found, prices = _priced(model)
    refresh: frozenset[WaitKind] = frozenset(("tool",) if closed else ("tool", "user"))
    agents = {name: (policy, Learning()) for name, policy in _policies(strategies, found).items()}
    result = Replay(found.name, closed, {name: Bill() for name in agents})
    now = 0.0
    for each in conversations:
        tools, system, steps = each if isinstance(each, Conversation) else Conversation.from_json(each)
        prompt = TextlessRequest(found, [tools] if tools else [], [system] if system else [])
        players = [
            (
                Player(CacheDriver(planner=Planner(), policy=policy, learning=learning, refreshable=refresh), prompt),
                result.bills[name],
            )
            for name, (policy, learning) in agents.items()
        ]
        for number, step in enumerate(steps):
            shared, size = prompt.advance(step), prompt.prefixes[-1].tokens
            shared = shared if number else 0
            result.ideal_pico += prices.cost(Usage(size, 0, shared, size - shared))
            following = steps[number + 1] if number + 1 < len(steps) else None
            until = now + following.gap_s if following else math.inf
            for player, bill in players:
                bill.add(player.send(now), number, prices)
                for call in player.wait(following.after if following else "user", now + step.api_s, until):
                    bill.add(call, number, prices)
            now = until if following else now + _BETWEEN_CONVERSATIONS_S
        result.conversations += 1
        result.requests += len(steps)
    if not result.requests:
        raise TraceError("There are no requests to replay.")
    return result


def _priced(name: str) -> tuple[Model, Prices]:
    for full_name in [name] if ":" in name else [f"anthropic:{name}", f"openai:{name}"]:
        model = find_model(full_name)
        if model.prices:
            return model, model.prices
    raise ConfigError(
        f'No prices are known for {name!r}. Name a model such as "anthropic:claude-sonnet-5-6", '
        "or give its prices with register_model."
    )


def _policies(strategies: Iterable[str] | Mapping[str, Any], model: Model) -> dict[str, Policy]:
    names = [strategies] if isinstance(strategies, str) else list(strategies) or _built_in(model)
    asked = strategies if strategies and isinstance(strategies, Mapping) else {name: name for name in names}
    return {name: resolve_policy(request=CachePolicy.of(cache)).for_model(model)[0] for name, cache in asked.items()}


def _built_in(model: Model) -> list[str]:
    if not model.rules.slots:
        return ["off"]
    automatic = [f"automatic:{ttl}" for ttl in model.rules.ttls if model.rules.automatic]
    return ["off", "prefix", "sticky", "ladder", *automatic, "adaptive"]
