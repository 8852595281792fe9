"""Reservations a second on a private PostgreSQL cluster with fsync on. Each one is settled too.

python -m benchmarks.postgres
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import tempfile
import time
from threading import Barrier

from benchmarks.ledger import call
from symloop.budget import Budget
from symloop.store import open_store
from tests.postgres import private_cluster

TASKS, DURATION_S = 50, 4.0


async def load(url: str, shared: bool, ready: Barrier) -> tuple[float, float]:
    """One process's reservations a second, and its CPU microseconds for each."""
    store, count = open_store(url), 0
    budgets = [Budget(usd=10**9, name="shared" if shared else f"{os.getpid()}-{task}") for task in range(TASKS)]
    await asyncio.gather(*(call(store, budget) for budget in budgets))
    ready.wait()
    start, cpu = time.perf_counter(), time.process_time()

    async def task(budget: Budget) -> None:
        nonlocal count
        while time.perf_counter() - start < DURATION_S:
            await call(store, budget)
            count += 1

    await asyncio.gather(*map(task, budgets))
    result = count / (time.perf_counter() - start), (time.process_time() - cpu) / count * 1e6
    await store.close()
    return result


def run_load(url: str, shared: bool, ready: Barrier) -> tuple[float, float]:
    return asyncio.run(load(url, shared, ready))


def main() -> None:
    context = multiprocessing.get_context("spawn")
    print(f"{'budgets':<14}{'processes':>10}{'reservations/s':>16}{'client CPU µs each':>20}")
    with private_cluster(fsync=True) as cluster, tempfile.TemporaryDirectory() as keys, context.Manager() as manager:
        os.environ["SYMLOOP_KEY_DIR"] = keys
        for shared in (True, False):
            for processes in (1, 2, 4, 8):
                url = cluster.new_store_url()
                with context.Pool(processes) as pool:
                    results = pool.starmap(run_load, [(url, shared, manager.Barrier(processes))] * processes)
                report = asyncio.run(open_store(url).verify())
                assert report.ok, report.problem
                rate, cpu_us = map(sum, zip(*results, strict=True))
                print(
                    f"{'one' if shared else 'one a task':<14}{processes:>10}{rate:>16,.0f}{cpu_us / processes:>20.0f}"
                )


if __name__ == "__main__":
    main()
