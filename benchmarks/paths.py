"""Everything else that users call, at a usual size and at ten times it. Nothing should grow faster than its job.

The simulator runs in another process, so the CPU is the client's alone.
"""

import asyncio
import gc
import itertools
import multiprocessing
import os
import random
import tempfile
import time
import tracemalloc

from benchmarks.peers.workload import INSTRUCTIONS
from symloop import Agent, Budget, Media, events, tool
from symloop.conversation.memory import unload
from symloop.replay import html_report, replay
from symloop.runtime.compaction import INSTRUCTION
from symloop.simulator import Call, Reply, Simulator
from symloop.store import open_store
from tests.postgres import private_cluster
from tests.providers.kit import png

MODEL = "anthropic:claude-sonnet-5-6"


def script(request):
    if request.prompt == INSTRUCTION:
        return "forever 1"
    times, width = request.prompt.split()[-2:]
    if times != "forever" and request.step >= int(times):
        return "Done."
    return Reply(calls=[Call("fetch", {"key": request.step})] * int(width))


def simulate(pipe):
    sim = Simulator(script, keep_requests=False)
    with sim.serve() as url:
        pipe.send(sim.environ(url))
        pipe.recv()


async def fetch(key: int) -> str:
    """Fetch a record."""
    return f"{key}: naïve café 漢字, " * 60


def agent(**settings):
    defaults = {"model": MODEL, "instructions": INSTRUCTIONS, "tools": [fetch], "budget": Budget(usd=10**5)}
    return Agent(**defaults | {"max_steps": 10**4} | settings)


async def cpu_ms(work):
    gc.collect()
    started = time.process_time()
    await work
    return 1000 * (time.process_time() - started)


def steps_on(**settings):
    return lambda size, store: cpu_ms(agent(**settings).run(f"{size} 1"))


def many_tools(size):
    return agent(tools=[fetch, *(tool(fetch, name=f"fetch_{number}") for number in range(size))])


async def declaring(size, store):
    return await cpu_ms(many_tools(size).run("0 1"))


async def with_many_tools(size, store):
    declared = many_tools(size)
    await declared.run("0 1")
    return await cpu_ms(declared.run("16 1"))


async def resuming(size, store):
    stored = agent(store=store)
    await stored.run(f"{size} 1", session="long")
    unload(open_store(store), lambda key: True)  # As in a new process.
    gc.collect()
    return await cpu_ms(stored.run("0 1", session="long"))


async def verifying(size, store):
    await agent(store=store).run(f"{size} 1")
    return await cpu_ms(open_store(store).verify())


def image(size, store):
    picture = Media(png(1000, 1000) + random.randbytes(size * 1000), "image/png")
    return cpu_ms(agent().run([picture, "8 1"]))


def traces(conversations, steps):
    chance = random.Random(0)

    def step(number):
        wait = {"after": chance.choice(["tool", "tool", "user"]), "gap_s": 10 ** chance.uniform(0, 3.3)}
        return {"keep": 2 * number, "append": [["text", 80], ["user", chance.randint(50, 900)]], **wait}

    return [
        {"tools_tokens": 3000, "system_tokens": 900, "steps": [*map(step, range(steps))]} for _ in range(conversations)
    ]


async def replaying(conversations, steps):
    replay(traces(conversations, steps), MODEL)


async def reporting(size, store):
    result = replay(traces(1, size), MODEL)
    return await cpu_ms(asyncio.to_thread(html_report, result))


PATHS = {
    "steps on Anthropic": (30, steps_on()),
    "steps on Responses": (30, steps_on(model="openai:gpt-6.2-sol")),
    "steps on Chat Completions": (30, steps_on(model="openai-chat:gpt-5.4")),
    "steps on OpenRouter": (30, steps_on(model="openrouter:anthropic/claude-sonnet-5.5")),
    "steps on SQLite": (30, lambda size, store: cpu_ms(agent(store=store).run(f"{size} 1"))),
    "steps to load and go on from": (100, resuming),
    "steps to verify": (100, verifying),
    "tools to declare": (50, declaring),
    "tools, for 16 steps": (50, with_many_tools),
    "parallel calls, for 4 steps": (10, lambda size, store: cpu_ms(agent().run(f"4 {size}"))),
    "parallel calls on SQLite": (10, lambda size, store: cpu_ms(agent(store=store).run(f"4 {size}"))),
    "KB of image, for 8 steps": (300, image),
    "conversations of 30 to replay": (20, lambda size, store: cpu_ms(replaying(size, 30))),
    "steps of one conversation to replay": (300, lambda size, store: cpu_ms(replaying(1, size))),
    "steps to report on": (300, reporting),
}


async def sizes(folder, postgres):
    paths = PATHS | {"steps on PostgreSQL": (30, steps_on(store=postgres))}
    print("| Size | CPU ms | At ten times | Growth |\n| --- | --- | --- | --- |")
    for number, (name, (size, measure)) in enumerate(paths.items()):
        _, usual, large = [
            await measure(each, f"sqlite:///{folder}/{number}-{each}.db") for each in (2, size, 10 * size)
        ]
        print(f"| {size} {name} | {usual:.0f} | {large:.0f} | {large / usual:.1f}x |", flush=True)


async def long_session(folder):
    """CPU and memory for each quarter of a 2,000-step session that compacts at 100,000 tokens."""
    for is_traced in (False, True):
        quarters, steps = [], iter(range(1, 10**6))

        def sample(event, quarters=quarters, steps=steps):
            if isinstance(event, events.ToolFinished) and next(steps) % 500 == 0:
                quarters.append((time.process_time(), tracemalloc.get_traced_memory()[1]))
                tracemalloc.reset_peak()

        if is_traced:
            tracemalloc.start()
        started = time.process_time()
        settings = {"store": f"sqlite:///{folder}/long.db", "compact_at_tokens": 100_000, "max_steps": 2000}
        await agent(subscribers=[sample], **settings).run("forever 1")
        times = [started, *(at for at, _ in quarters)]
        if is_traced:
            print("Peak MB by quarter:", [round(peak / 2**20, 1) for _, peak in quarters])
        else:
            print(
                "CPU ms per step by quarter:", [round(2 * (end - start), 2) for start, end in itertools.pairwise(times)]
            )


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=simulate, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch, private_cluster(fsync=True) as cluster:
        os.environ.update(ours.recv(), XDG_DATA_HOME=scratch, XDG_CONFIG_HOME=scratch)
        asyncio.run(sizes(scratch, cluster.new_store_url()))
        asyncio.run(long_session(scratch))
