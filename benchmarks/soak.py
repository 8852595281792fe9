"""`symloop serve` under a cap on memory, with ten times the usual users, sessions and body size.

python -m benchmarks.soak

The usual load is 20 users with 150 conversations, and bodies of 20 KB. Every request here has a system text of its own,
which is the worst case for the server's caches. Half of the conversations have a session id. Meanwhile another client
asks for /healthz twenty times a second. The model is simulated, the store is SQLite, and it needs Linux.
"""

from __future__ import annotations

import asyncio
import os
import re
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import quantiles

import aiohttp

from benchmarks.server import ADMIN, cpu_s, question, set_limit, started
from symloop.server.credentials import issue_token
from symloop.simulator import Simulator

USERS, CONVERSATIONS, TURNS, BODY_BYTES = 200, 1500, 2, 200_000
AT_ONCE, ROUNDS = 10, 10
MEMORY_CAP_BYTES = 1024 * 2**20
"""On the server's data segment, which has its heap and its threads' stacks."""


def resident_mib(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


async def soak(server: str, pid: int) -> None:
    tokens = [issue_token(f"user-{number}") for number in range(USERS)]
    statuses, waits_ms, slots = Counter[int](), list[float](), asyncio.Semaphore(AT_ONCE)

    async def converse(number: int) -> None:
        headers = {"x-api-key": tokens[number % USERS]} | ({"x-session-id": f"talk-{number}"} if number % 2 else {})
        system, messages = f"Customer {number}. " + "policy " * (BODY_BYTES // 14), []
        async with slots:
            for turn in range(TURNS):
                messages.append({"role": "user", "content": f"Turn {turn}. " + "detail " * (BODY_BYTES // 14 // TURNS)})
                body = question("", stream=False) | {"system": system, "messages": messages}
                async with http.post(f"{server}/v1/messages", json=body, headers=headers) as response:
                    statuses[response.status] += 1
                    messages.append({"role": "assistant", "content": (await response.json())["content"]})

    async def check_health() -> None:
        while True:
            start = time.perf_counter()
            await http.get(f"{server}/healthz", raise_for_status=True)
            waits_ms.append((time.perf_counter() - start) * 1000)
            await asyncio.sleep(0.05)

    async with aiohttp.ClientSession() as http:
        for name in ("server-daily", "user-daily"):
            await set_limit(http, server, name, "10000")
        health = asyncio.create_task(check_health())
        print(f"{'requests':>9}{'resident MiB':>14}{'server CPU ms each':>20}{'/healthz p50 ms':>17}{'worst ms':>10}")
        for start in range(0, CONVERSATIONS, per_round := CONVERSATIONS // ROUNDS):
            before = cpu_s(pid)
            waits_ms.clear()
            await asyncio.gather(*map(converse, range(start, start + per_round)))
            cpu_ms = (cpu_s(pid) - before) * 1000 / (per_round * TURNS)
            waits = f"{quantiles(waits_ms, n=2)[0]:>17.0f}{max(waits_ms):>10.0f}"
            print(f"{statuses.total():>9}{resident_mib(pid):>14}{cpu_ms:>20.1f}{waits}")
        assert not health.done() and set(statuses) == {200}, statuses
        health.cancel()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, started("simulate") as (simulator, _):
        os.environ.update(Simulator.environ(simulator), SYMLOOP_KEY_DIR=folder, SYMLOOP_ADMIN_KEY=ADMIN["x-admin-key"])
        with started("serve", "benchmarks.server:agent", "--store", f"sqlite:///{folder}/soak.db") as (server, process):
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
            asyncio.run(soak(server, process.pid))


if __name__ == "__main__":
    main()
