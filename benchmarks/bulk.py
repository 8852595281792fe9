"""Large jobs against the simulator: the figures of docs/bulk.md. Every bill is simulated.

python -m benchmarks.bulk [PART ...] [--scale 0.1]

The parts are extractions, loops, kills, pacing, memory and speed. pydantic-ai is compared where it is installed.
"""

import argparse
import asyncio
import importlib.util
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from datetime import timedelta
from unittest import mock

from symloop import Agent, Budget, Outcome
from symloop.clock import VirtualClock
from symloop.providers import Anthropic
from symloop.simulator import Call, RateLimit, Simulator, Tiers
from symloop.store import open_store

MODEL_ID, DAY = "claude-sonnet-5-6", 86_400
WORDS = ["invoice", "total", "due", "net", "supplier", "order", "shipped", "units", "price", "tax", "the", "of", "and"]
HAS_PEER = importlib.util.find_spec("pydantic_ai") is not None
PROCESSES = multiprocessing.get_context("spawn")


def text(seed, tokens):
    return " ".join(random.Random(seed).choices(WORDS, k=tokens * 4 // 6))


INSTRUCTIONS = text("instructions", 1500)


def documents(count, tokens=2000):
    return (f"Document {number}. {text(number, tokens // 2 + number * 37 % tokens)}" for number in range(count))


async def lookup(order: int) -> str:
    """Look up an order."""
    return text(order, 600)


def extracts(request):
    return text("answer", 100)


def takes_ten_steps(request):
    return Call("lookup", {"order": request.step}) if request.step < 9 else extracts(request)


async def bill(script, prompts, *, hit_rate=1.0, batch_s=0, max_wait_s=None, **settings):
    sim = Simulator(script, VirtualClock(), keep_requests=False, tiers=Tiers(hit_rate=hit_rate, batch_s=batch_s))
    agent = Agent(model=Anthropic(MODEL_ID, sim.anthropic()), instructions=INSTRUCTIONS, clock=sim.clock, **settings)
    async for _, result in agent.run_as_completed(prompts, max_wait_s=max_wait_s):
        assert result.outcome is Outcome.DONE
    return sim.bill


async def run_peer(client, prompts, *, is_batched, tools=(), **caching):
    import pydantic_ai
    from pydantic_ai.capabilities import BatchModelRequests
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    prompts = list(prompts)
    batching = BatchModelRequests(max_requests=len(prompts), poll_interval=timedelta(seconds=0.1))
    agent = pydantic_ai.Agent(
        AnthropicModel(MODEL_ID, provider=AnthropicProvider(anthropic_client=client)),
        instructions=INSTRUCTIONS,
        tools=list(tools),
        model_settings={"anthropic_cache_instructions": True, "max_tokens": 4096, **caching},
        capabilities=[batching] * is_batched,
    )
    places = asyncio.Semaphore(len(prompts) if is_batched else 64)

    async def run(prompt):
        async with places:
            await agent.run(prompt)

    await asyncio.gather(*map(run, prompts))


async def peers_bill(script, prompts, *, hit_rate, **settings):
    sim = Simulator(script, VirtualClock(), keep_requests=False, tiers=Tiers(hit_rate=hit_rate))
    await run_peer(sim.anthropic(), prompts, is_batched=True, **settings)
    return sim.bill


def show(label, amount, base):
    print(f"  {label:<58} ${amount:>7.2f}  {amount / base:.3f}", flush=True)


async def extractions(scale):
    count = round(5000 * scale)
    print(f"{count:,} one-step extractions, against the best fixed strategy")
    fixed = {name: await bill(extracts, documents(count), cache=name) for name in ("prefix", "automatic")}
    for name, amount in fixed.items():
        show(f"at once, cache={name!r}", amount, best := min(fixed.values()))
    show("at once, by default", await bill(extracts, documents(count)), best)
    for hit_rate in (0.98, 0.3):
        ours = await bill(extracts, documents(count), hit_rate=hit_rate, batch_s=1800, max_wait_s=DAY)
        show(f"max_wait_s=86400, hit rate {hit_rate:.0%}", ours, best)
    if HAS_PEER:
        show("pydantic-ai's batches, hit rate 98%", await peers_bill(extracts, documents(count), hit_rate=0.98), best)


async def loops(scale):
    count = round(500 * scale)
    print(f"{count:,} loops of ten steps, against the cheaper of all live and all batched")
    live = await bill(takes_ten_steps, documents(count), tools=[lookup])
    for hit_rate, batch_s in ((0.98, 0), (0.9, 0), (0.3, 0), (0.98, 1200)):
        setting = {"tools": [lookup], "hit_rate": hit_rate, "batch_s": batch_s, "max_wait_s": DAY}
        with mock.patch("symloop.bulk.advisor.cheapest", lambda call, tiers, *_, **__: tiers[-1]):
            batched = await bill(takes_ten_steps, documents(count), **setting)
        print(f" hit rate {hit_rate:.0%}, batches that take {batch_s} s")
        show("all live", live, best := min(live, batched))
        show("all batched", batched, best)
        show("max_wait_s=86400", await bill(takes_ten_steps, documents(count), **setting), best)
        if HAS_PEER and hit_rate < 0.5:  # It batches every step, so elsewhere too it pays as "all batched".
            setting = {"tools": [lookup], "hit_rate": hit_rate, "anthropic_cache": True}
            show("pydantic-ai's batches", await peers_bill(takes_ten_steps, documents(count), **setting), best)


def run_job(environment, store, count, options, answer=None, *, model=f"anthropic:{MODEL_ID}", is_peer=False):
    """In a process of its own, so that its CPU time and memory leave out the simulator's."""
    os.environ.update(environment)

    async def run(count, options):
        if is_peer:
            import anthropic

            await run_peer(anthropic.AsyncAnthropic(), documents(count, 500), is_batched="max_wait_s" in options)
            return
        agent = Agent(model=model, instructions=INSTRUCTIONS, store=store, max_output_tokens=4096)
        async for _, result in agent.run_as_completed(documents(count, 500), **options):
            assert result.outcome is Outcome.DONE

    async def measure():
        if answer:
            await run(1, {})  # Imports are not the job's.
        began = time.process_time()
        await run(count, options)
        if answer:
            answer.put((time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))

    asyncio.run(measure())


class Killing(Simulator):
    """Kills its client at some request: before serving it, after, or a moment later."""

    victim, countdown, dice = None, 0, random.Random(0)

    async def _handle(self, method, path, headers, raw):
        self.countdown -= 0.02 if path.endswith("_tokens") else 1  # Or nearly every kill would fall on a count.
        if not -1 < self.countdown <= 0 or not self.victim:
            return await super()._handle(method, path, headers, raw)
        self.countdown = -1
        moment, pid = self.dice.choice(["before", "after", "later", "later"]), self.victim.pid
        self.moments[f"{method} {'/'.join(path.split('/')[:4])[:20]} {moment}"] += 1
        if moment == "before":
            os.kill(pid, signal.SIGKILL)
            raise ConnectionError
        response = await super()._handle(method, path, headers, raw)
        delay_s = self.dice.uniform(0, 0.3) if moment == "later" else 0
        asyncio.get_running_loop().call_later(delay_s, self.victim.kill)
        return response


async def kills(scale):
    count = round(300 * scale)
    print(f"A job of {count} in batches, killed at random points until it finishes")
    for seed in range(6):
        model = f"anthropic:{MODEL_ID}" if seed % 2 else "openai:gpt-6.2-sol"
        sim = Killing(extracts, tiers=Tiers(hit_rate=0.98, batch_s=0.5, failure_rate=0.05), seed=seed)
        sim.moments, options = Counter(), {"job": "invoices", "max_wait_s": DAY, "budget": Budget(usd=count / 100)}
        with tempfile.TemporaryDirectory() as folder, sim.serve() as url:
            store = f"sqlite:///{folder}/jobs.db"
            while sim.victim is None or sim.victim.exitcode:
                assert sim.victim is None or sim.victim.exitcode == -signal.SIGKILL
                arguments = (sim.environ(url), store, count, options)
                sim.victim = PROCESSES.Process(target=run_job, args=arguments, kwargs={"model": model})
                sim.countdown = sim.dice.randint(1, 6 + 4 * sim.moments.total())
                sim.victim.start()
                sim.victim.join()
            (ledger,) = await open_store(store).spend(by="model")
            open_holds = len(await open_store(store).holds())
            await open_store(store).close()
        paid = Counter(request.prompt for request in sim.requests if request.cost)
        print(
            f"  {model}: {sim.moments.total()} kills, bill ${sim.bill:.4f}, ledger ${ledger.spent.usd:.4f} and "
            f"${ledger.uncertain.usd:.4f} uncertain, {paid.total() - len(paid)} paid twice, {open_holds} holds open"
        )
        print(f"    {', '.join(sim.moments)}", flush=True)


async def pacing(scale):
    print("300 gathered runs against 50 requests a minute (over loopback, a minute is two seconds)")
    for limit in ({}, {"sends_headers": False}, {"refills_steadily": False}):
        for is_real in (False, True):
            rate_limit = RateLimit(requests=50, per_s=2 if is_real else 60, **limit)
            sim = Simulator(extracts, None if is_real else VirtualClock(), rate_limit=rate_limit)
            with sim.serve() as url:
                model = Anthropic(MODEL_ID, base_url=url) if is_real else Anthropic(MODEL_ID, sim.anthropic())
                agent = Agent(model=model, clock=sim.clock)
                results = await asyncio.gather(*map(agent.run, documents(300, 50)), return_exceptions=True)
            done = sum(not isinstance(result, Exception) for result in results)
            refused = sum(request.status == 429 for request in sim.requests)
            minutes = (sim.requests[-1].started_at - sim.requests[0].started_at) / rate_limit.per_s
            where = "loopback" if is_real else "virtual time"
            print(f"  {where}, {limit or 'as providers do'}: {done} finish, {refused} 429s, {minutes:.1f} minutes")


def measured(count, options, *, has_store=False, is_peer=False):
    sim, answer = Simulator(extracts, keep_requests=False), PROCESSES.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder, sim.serve() as url:
        store = f"sqlite:///{folder}/jobs.db" if has_store else None
        arguments = (sim.environ(url), store, count, options | ({"job": "invoices"} if has_store else {}), answer)
        process = PROCESSES.Process(target=run_job, args=arguments, kwargs={"is_peer": is_peer})
        process.start()
        process.join()
    assert not process.exitcode
    cpu_s, peak_mb = answer.get()
    label = f"{'pydantic-ai' if is_peer else 'symloop'}, {'batches' if options else 'live'}{', SQLite' * has_store}"
    print(f"  {label:<28} {count:>7,} runs  {cpu_s / count * 1000:5.2f} ms of CPU each  {peak_mb:5.0f} MB", flush=True)


async def memory(scale):
    print("CPU and peak memory of the job's process, at the usual size and at ten times it")
    for options, has_store in (({}, False), ({"max_wait_s": DAY}, True)):
        for count in (5000, 50_000):
            measured(round(count * scale), options, has_store=has_store)


async def speed(scale):
    print("CPU and peak memory beside pydantic-ai")
    for options in ({}, {"max_wait_s": DAY}):
        measured(count := round(2000 * scale), options)
        measured(count, options, has_store=True)
        if HAS_PEER:
            measured(count, options, is_peer=True)


PARTS = {part.__name__: part for part in (extractions, loops, kills, pacing, memory, speed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each job")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part called {min(unknown)}")
    for name in options.parts:
        asyncio.run(PARTS[name](options.scale))


if __name__ == "__main__":
    main()
