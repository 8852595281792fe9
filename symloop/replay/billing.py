"""Billing recorded traffic under several strategies."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from symloop.cache import (
    CacheDriver,
    CachePolicy,
    Learning,
    Planner,
    TrimPolicy,
    WaitKind,
    as_trim_policy,
    resolve_policy,
    strategy_names,
)
from symloop.errors import ConfigError
from symloop.models import Model, Prices, find_model
from symloop.replay.baselines import BASELINES, Setting
from symloop.replay.bills import Bill, Replay, StepBill
from symloop.replay.player import Call, Player
from symloop.replay.schedule import Scheduled, schedule, summarize
from symloop.replay.trace import Conversation, TraceError, Traffic
from symloop.simulator.prefix_cache import PrefixCache


def replay(
    conversations: Iterable[Conversation | Mapping[str, Any]],
    model: str | None = None,
    strategies: Iterable[str] | Mapping[str, Any] = (),
    *,
    closed: bool = False,
    trim: bool | TrimPolicy = False,
    baselines: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Replay:
    """Bill the conversations' input at `model`'s prices and under its rules; by default, those of the commonest one.

    `strategies` are "NAME", "NAME:TTL" or a baseline's name, or a mapping from labels to anything that `cache=` takes.
    The default is the built-in ones that the model can run, and `baselines` adds all the baselines. `trim` is as on an
    agent. When `closed`, nothing is refreshed while a person is waited for. `progress` gets the fraction done.
    """
    trim_policy = as_trim_policy(trim)
    scheduled = schedule(
        each if isinstance(each, Conversation) else Conversation.from_json(each) for each in conversations
    )
    if not scheduled:
        raise TraceError("There are no requests to replay.")
    found, prices = _find_priced(model or _commonest_model(scheduled))
    settings = _settings(strategies, found, trim_policy) | (BASELINES if baselines else {})
    passes = {name: _Pass(found, prices, setting, closed=closed) for name, setting in settings.items()}
    for done, each in enumerate(passes.values()):
        for position in each.play(scheduled):
            if progress:
                progress((done + (position + 1) / len(scheduled)) / len(passes))
    return Replay(
        model=found.name,
        closed=closed,
        trimmed=trim_policy is not None,
        summaries=summarize(scheduled, found, prices),
        bills={name: each.bill for name, each in passes.items()},
        damaged_lines=conversations.damaged_lines if isinstance(conversations, Traffic) else 0,
    )


class _Pass:
    """All the traffic under one strategy.

    Each conversation is a generator that yields the time of its next action before taking it. Always resuming the
    earliest makes the shared cache and the strategy's learning see events in the order in which they happened.
    """

    def __init__(self, model: Model, prices: Prices, setting: Setting, *, closed: bool) -> None:
        self.bill = Bill()
        self._model, self._prices, self._setting, self._closed = model, prices, setting, closed
        self._policy, _ = resolve_policy(request=CachePolicy.of(setting.cache)).for_model(model)
        self._learning: dict[tuple[str, bool], Learning] = defaultdict(Learning)
        self._shared_cache = PrefixCache(model.rules)
        self._under_way: list[tuple[float, int, Iterator[float]]] = []

    def play(self, scheduled: Sequence[Scheduled]) -> Iterator[int]:
        """Play them all, yielding each one's position as it starts."""
        for position, each in enumerate(scheduled):
            self._run_until(each.starts_at)
            heapq.heappush(self._under_way, (each.starts_at, position, self._converse(position, each)))
            if each.conversation.started_at is None:
                self._run_until(math.inf)
            yield position
        self._run_until(math.inf)

    def _run_until(self, time: float) -> None:
        while self._under_way and self._under_way[0][0] <= time:
            _, position, conversation = self._under_way[0]
            if (next_at := next(conversation, None)) is None:
                heapq.heappop(self._under_way)
            else:
                heapq.heapreplace(self._under_way, (next_at, position, conversation))

    def _converse(self, position: int, scheduled: Scheduled) -> Iterator[float]:
        conversation, request = scheduled.conversation, scheduled.new_request(self._model)
        waits: list[WaitKind] = ["tool"] if self._closed or conversation.subagent else ["tool", "user"]
        driver = CacheDriver(
            planner=Planner(),
            policy=self._policy,
            learning=self._learning[conversation.agent, conversation.subagent],
            refreshable=frozenset(waits),
            trim=self._setting.trim,
        )
        cache = PrefixCache(self._model.rules) if conversation.started_at is None else self._shared_cache
        player = Player(driver, request, cache, marks_cleared_part=self._setting.marks_cleared_part)
        steps, bills = conversation.steps, []
        sent, advanced = list(scheduled.times.items()), 0
        for (at, now), (next_at, until) in zip(sent, [*sent[1:], (len(steps), math.inf)], strict=True):
            yield now
            for step in steps[advanced : at + 1]:
                request.advance(step)
            advanced, bill = at + 1, self._step_bill(player.step(now))
            kind = steps[next_at].after if next_at < len(steps) else "user"
            for due in player.wait(kind, now + steps[at].api_s, until):
                yield due
                if not (refresh := player.refresh(due)):
                    break
                pico = bill.refresh_pico + self._prices.cost(refresh.usage)
                bill = bill._replace(refreshes=bill.refreshes + 1, refresh_pico=pico)
            bills.append(bill)
        self.bill.add_conversation(position, bills)

    def _step_bill(self, call: Call) -> StepBill:
        usage, rates = call.usage, self._prices.rates(call.usage.input_tokens)
        read, uncached = usage.cache_read_tokens or 0, usage.uncached_tokens
        return StepBill(
            read_tokens=read,
            written_tokens=usage.cache_write_tokens or 0,
            uncached_tokens=uncached,
            read_pico=read * rates.read,
            written_pico=sum([tokens * rates.write_at(ttl) for ttl, tokens in usage.cache_write_by_ttl.items()]),
            uncached_pico=uncached * rates.input,
            miss=call.miss,
            cleared_tokens=sum([each.saves_tokens for each in call.cleared]),
        )


def _commonest_model(scheduled: Sequence[Scheduled]) -> str:
    requests = Counter[str]()
    for each in scheduled:
        requests[each.conversation.model] += len(each.times) if each.conversation.model else 0
    if not requests.total():
        raise ConfigError("The traffic names no model. Say whose prices apply, such as --model claude-sonnet-5-6.")
    return requests.most_common(1)[0][0]


def _find_priced(name: str) -> tuple[Model, Prices]:
    for full_name in [name] if ":" in name else [f"anthropic:{name}", f"openai:{name}"]:
        model = find_model(full_name)
        if model.prices:
            return model, model.prices
    raise ConfigError(
        f'No prices are known for {name!r}. Name a model such as "anthropic:claude-sonnet-5-6", '
        "or give its prices with register_model."
    )


def _settings(asked: Iterable[str] | Mapping[str, Any], model: Model, trim: TrimPolicy | None) -> dict[str, Setting]:
    if asked and isinstance(asked, Mapping):
        return {label: Setting(cache, trim) for label, cache in asked.items()}
    names = [asked] if isinstance(asked, str) else list(asked) or _built_in(model)
    baselines = BASELINES.keys() - strategy_names()  # A user's own strategy keeps its name.
    return {name: BASELINES[name] if name in baselines else Setting(name, trim) for name in names}


def _built_in(model: Model) -> list[str]:
    if not model.rules.slots:
        return ["off"]
    automatic = [f"automatic:{ttl}" for ttl in model.rules.ttls if model.rules.automatic]
    return ["off", "prefix", "sticky", "ladder", *automatic, "adaptive"]
