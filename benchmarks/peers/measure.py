"""One measurement of one contender, in a process of its own: `measure KIND CONTENDER PROTOCOL [SIZE...]`."""

import asyncio
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.peers import contenders, workload

CPU_S = 3
"""Each figure is the median of as many rounds as it takes to use this much."""


async def converse(run, requests, conversations=1):
    calls_before = workload.calls
    answers = await asyncio.gather(*(run(workload.prompt(requests, number)) for number in range(conversations)))
    assert set(answers) == {"Done."}, answers[:1]
    assert workload.calls - calls_before == (requests - 1) * conversations


async def median_cpu_ms(work):
    samples = []
    while sum(samples) < 1000 * CPU_S:
        started = time.process_time()
        await work()
        samples.append(1000 * (time.process_time() - started))
    return statistics.median(samples)


async def cpu(make, requests, conversations):
    """Milliseconds per request, of all the process's threads."""
    run = make()
    await converse(run, 24)
    repeats = max(1, 64 // (requests * conversations))

    async def work():
        for _ in range(repeats):
            await converse(run, requests, conversations)

    return await median_cpu_ms(work) / (repeats * requests * conversations)


async def stream(make):
    """Milliseconds per 1,000-delta reply."""
    run = make()
    deltas = len(await run("long"))
    assert 1000 <= deltas <= 1002, deltas
    return await median_cpu_ms(lambda: run("long"))


async def memory(make, requests, conversations):
    """Resident megabytes, with every conversation waiting in its last tool call."""
    run = make()
    barrier, resident = asyncio.Barrier(conversations), []

    async def wait_for_all():
        if barrier.n_waiting == conversations - 1:
            gc.collect()
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        await barrier.wait()

    workload.on_last_call = wait_for_all
    await converse(run, requests, conversations)
    return resident[0] / 2**20


async def once(make, requests):
    """The simulator takes the measure: the bill, or when the first request came."""
    await converse(make(), requests)


async def long(make, requests, result_chars):
    workload.result_chars = result_chars
    await converse(make(), requests)


async def limited(make, tokens, conversations):
    run = make(token_limit=tokens)
    await asyncio.gather(*(run(workload.prompt(1000, number)) for number in range(conversations)))


if __name__ == "__main__":
    kind, contender, protocol, *sizes = sys.argv[1:]

    def make(**settings):
        return getattr(contenders, contender)(protocol, **settings)

    print(json.dumps(asyncio.run(globals()[kind](make, *map(int, sizes)))))
