"""The paid call on its own: a raw request body, with no agent, run or session."""

import hashlib
import json
import pickle
from dataclasses import dataclass

import pytest

from symloop import Budget
from symloop.budget import Exhausted, Scope
from symloop.cache import CacheDriver, Learning, Outline, Planner, resolve_policy
from symloop.metering import MeteredRequest, PaidCall, Payer, PromptSize, Quote, Terms, settlement_for
from symloop.metering.clearance import Clearance
from symloop.metering.payer import NothingToSave
from symloop.metering.progress import ReplyProgress
from symloop.providers import Anthropic, WireRequest
from symloop.reporting import Reporter
from symloop.store import MemoryStore, open_store
from tests.kit import MODEL_ID, assert_each_reads_the_last


@dataclass(kw_only=True)
class Texts(MeteredRequest):
    """One user message of several texts."""

    provider: Anthropic
    texts: list

    def encode(self, plan, *, prefers_stream):
        content = [{"type": "text", "text": text} for text in self.texts]
        for index, ttl in plan.markers:
            content[index]["cache_control"] = {"type": "ephemeral", "ttl": ttl}
        return Body(self.provider, {"model": MODEL_ID, "messages": [{"role": "user", "content": content}]})


@dataclass
class Body:
    provider: Anthropic
    fields: dict

    def with_limit(self, max_output_tokens):
        return json.dumps(self.fields | {"max_tokens": max_output_tokens}).encode()

    def sha256(self, max_output_tokens):
        return hashlib.sha256(self.with_limit(max_output_tokens)).hexdigest()

    async def send(self, hold, progress):
        return await self.provider.send(WireRequest(self.with_limit(hold.output_tokens), {}, False), progress)

    async def count_tokens(self):
        return None


def request_of(sim, texts):
    provider = Anthropic(MODEL_ID, sim.anthropic())
    outline = Outline(provider.model, {})
    for count, text in enumerate(texts, 1):
        outline.add("user", len(text) // 4, hashlib.sha256("".join(texts[:count]).encode()).digest(), markable=True)
    size = PromptSize(0, sum(map(len, texts)) + 100)
    return Texts(
        provider=provider,
        texts=texts,
        model=provider.model,
        account=provider.account,
        outline=outline,
        size=size,
        max_output_tokens=1000,
    )


def payer_of(sim, store, budget):
    scope = Scope(run="run", session="session", user=None, durable=store.durable)
    return Payer(store=store, reporter=Reporter("run"), budgets=[(budget, scope)], clock=sim.clock)


def new_cache():
    return CacheDriver(planner=Planner(), policy=resolve_policy(), learning=Learning())


async def test_raw_bodies_are_cached_held_and_settled_until_the_budget_is_spent(sim):
    store, cache, budget, texts = MemoryStore(), new_cache(), Budget(usd="0.10"), []
    payer = payer_of(sim, store, budget)
    with pytest.raises(Exhausted):
        while True:
            texts.append(f"Part {len(texts)} of a long report. " * 200)
            await PaidCall(request=request_of(sim, texts), payer=payer, cache=cache).make()
    assert_each_reads_the_last(sim.requests)
    assert 0 < sim.bill == payer.spent.usd <= budget.usd
    reserved = [entry.fields["request_hash"] async for entry in store.export() if entry.fields["kind"] == "reserved"]
    assert reserved == [hashlib.sha256(request.raw).hexdigest() for request in sim.requests]
    assert (await store.verify()).problem is None


async def test_a_reply_is_settled_hours_later_from_nothing_but_its_hold(sim, tmp_path):
    store, request = open_store(f"sqlite:///{tmp_path}/ledger.db"), request_of(sim, ["A long report. " * 500])
    plan = new_cache().plan(request.outline, now=sim.clock.now())
    body = request.encode(plan, prefers_stream=False)
    quote = Quote(request, plan, payer_of(sim, store, Budget(usd=1, name="team")))
    hold = await quote.reserve(body, Terms(), NothingToSave())
    saved = pickle.dumps((hold, await body.send(hold, ReplyProgress(Clearance(), Reporter("run"), Terms()))))
    await store.close()
    sim.clock.advance(5 * 3600)

    hold, reply = pickle.loads(saved)
    (balance,) = await store.settle(hold, settlement_for(reply, hold=hold, model=request.model))
    assert (balance.spent.usd, balance.held.usd, balance.uncertain.usd) == (sim.bill, 0, 0)
    await store.close()
