"""What a reserve-and-settle pair costs, on an empty ledger and a full one, and what verifying the full one takes.

python -m benchmarks.ledger [--entries 1000000]
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from symloop.budget import Budget, HoldRequest, Scope, Settlement
from symloop.money import NOTHING, Amount
from symloop.store import MemoryStore, Store, open_store
from symloop.usage import Usage

PROMPT, OUTPUT_TOKEN = Amount(45_000_000_000, 12_000), Amount(15_000_000, 1)
ENDING = Settlement("settled", Amount(7_000_000_000, 12_200), Usage(12_000, 200, 11_500, 480, {"5m": 480}))
ROUNDS, PAIRS_A_ROUND = 5, 2000


async def call(store: Store, budget: Budget, run: str = "") -> None:
    pots = (budget.pot(Scope(run, "", None, store.durable), time.time()),)
    request = HoldRequest(
        id=os.urandom(12).hex(),
        pots=pots,
        model="claude-sonnet-5-6",
        purpose="step",
        fixed=PROMPT,
        per_output_token=OUTPUT_TOKEN,
        max_output_tokens=4096,
        min_output_tokens=256,
        keep_free=NOTHING,
        request_hash=_hash,
    )
    await store.settle(await store.reserve(request), ENDING)


def _hash(output_tokens: int) -> str:
    return f"{output_tokens:064x}"


async def run_pairs(store: Store, budget: Budget, pairs: int, tasks: int) -> tuple[float, float]:
    """Pairs a second, and CPU microseconds a pair over all threads. Each run makes five calls."""

    async def task() -> None:
        for _ in range(pairs // tasks // 5):
            run = os.urandom(12).hex()
            for _ in range(5):
                await call(store, budget, run)

    wall, cpu = time.perf_counter(), time.process_time()
    await asyncio.gather(*(task() for _ in range(tasks)))
    return pairs / (time.perf_counter() - wall), (time.process_time() - cpu) / pairs * 1e6


async def compare(stores: dict[str, Store]) -> None:
    """The stores take turns, so that a busy spell on the machine falls on all of them."""
    budget = Budget(usd=10**9, name="shared")
    print(f"{'store':<28}{'tasks':>6}{'pairs/s':>10}{'CPU µs/pair':>13}")
    for tasks in (1, 50):
        rounds = [[await run_pairs(s, budget, PAIRS_A_ROUND, tasks) for s in stores.values()] for _ in range(ROUNDS)]
        for name, results in zip(stores, zip(*rounds, strict=True), strict=True):
            rate, cpu_us = map(statistics.median, zip(*results, strict=True))
            print(f"{name:<28}{tasks:>6}{rate:>10,.0f}{cpu_us:>13.0f}")


def verify(url: str) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    report = asyncio.run(open_store(url).verify())
    assert report.ok, report.problem
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return (
        f"verify: {report.entries:,} entries in {time.perf_counter() - wall:.1f} s "
        f"({time.process_time() - cpu:.1f} s of CPU); the process peaked at {peak_mb:.0f} MB"
    )


async def main(entries: int, folder: Path) -> None:
    os.environ["SYMLOOP_KEY_DIR"] = str(folder)
    url = f"sqlite:///{folder}/full.db"
    full, empty = open_store(url), open_store(f"sqlite:///{folder}/empty.db")
    await run_pairs(full, Budget(usd=1, per="run"), entries // 2, tasks=100)
    await full.close()
    print(f"{entries:,} entries in {entries // 10:,} pots take {(folder / 'full.db').stat().st_size / 1e6:,.0f} MB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        print(fresh_process.submit(verify, url).result())
    await compare({"memory": MemoryStore(), "SQLite, empty": empty, f"SQLite, {entries:,} entries": full})
    await asyncio.gather(full.close(), empty.close())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(parser.parse_args().entries, Path(scratch)))
