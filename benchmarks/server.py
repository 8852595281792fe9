"""`symloop serve` under 200 concurrent streams, and the latency that it adds for a single client.

python -m benchmarks.server

The server and the simulator are processes of their own. Added latency is the time of a request through the server
less that of the same request sent straight to the simulator, so it includes the library, its SDK and the ledger.
On SQLite it is mostly the disk's, since every commit is synced. With TMPDIR=/dev/shm the rest is left.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp

from symloop import Agent
from symloop.server.credentials import issue_token
from symloop.simulator import Request, Simulator
from symloop.store import open_store
from tests.integrations.processes import reserve_port

STREAMS, USERS, TURNS = 200, 20, 3
TIGHT_USD = "0.10"
WARM_UP, SAMPLES = 50, 500
MODEL_ID = "claude-sonnet-5-6"
INSTRUCTIONS = "Answer questions about orders, briefly and in plain words. " * 100
ADMIN = {"x-admin-key": "benchmark"}

agent = Agent(name="desk", model=f"anthropic:{MODEL_ID}", instructions=INSTRUCTIONS, max_output_tokens=1000)
_all_open = asyncio.Barrier(STREAMS)


async def play(request: Request) -> str:
    """The simulated model's part. It answers "together" only once that many requests are open at the same time."""
    if request.prompt.startswith("together"):
        await _all_open.wait()
    return "Your order has shipped."


@contextmanager
def started(*arguments: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """A symloop command that listens on a port: its URL and its process."""
    port = reserve_port()
    line = [sys.executable, "-m", "symloop", *arguments, "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout and process.stdout.readline(), f"{' '.join(line)} did not start"
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


@contextmanager
def servers(store: str) -> Iterator[tuple[str, str]]:
    with started("simulate", "--script", "benchmarks.server:play") as (simulator, _):
        os.environ.update(Simulator.environ(simulator))
        with started("serve", "benchmarks.server:agent", "--store", store) as (server, _):
            yield server, simulator


def cpu_s(pid: int) -> float:
    """The CPU time that a process has used, on Linux."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def question(text: str, *, stream: bool) -> dict[str, Any]:
    return {"model": "desk", "max_tokens": 1000, "stream": stream, "messages": [{"role": "user", "content": text}]}


async def set_limit(http: aiohttp.ClientSession, server: str, name: str, usd: str) -> None:
    await http.put(f"{server}/api/budgets/{name}", json={"usd": usd}, headers=ADMIN, raise_for_status=True)


async def streams(server: str, simulator: str, limit_usd: str, opening: str) -> str:
    tokens = [issue_token(f"user-{number}") for number in range(USERS)]
    endings = Counter[str]()

    async def converse(number: int) -> None:
        headers = {"x-api-key": tokens[number % USERS], "x-session-id": f"talk-{number}"}
        for turn in range(TURNS):
            body = question(f"{opening} {number}.{turn}: where is my order?", stream=True)
            async with http.post(f"{server}/v1/messages", json=body, headers=headers) as response:
                text = await response.text()
            is_spent = response.status == 402 or '"billing_error"' in text
            endings["answered" if "event: message_stop" in text else "refused" if is_spent else "errors"] += 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await set_limit(http, server, "server-daily", limit_usd)
        # On a cold prefix the others would wait for the first, which waits for them.
        await http.post(f"{server}/v1/messages", json=question("Hello", stream=False), headers={"x-api-key": tokens[0]})
        start = time.perf_counter()
        await asyncio.gather(*map(converse, range(STREAMS)))
        seconds = time.perf_counter() - start
        bill = Decimal((await (await http.get(f"{simulator}/simulator/bill")).json())["bill"])
        balances = (await (await http.get(f"{server}/api/budgets", headers=ADMIN)).json())["balances"]
    (pot,) = [each for each in balances if "server-daily" in each["pot"]]
    assert not endings["errors"], endings
    assert Decimal(pot["spent"]["usd"]) == bill <= Decimal(limit_usd), (pot, bill)
    assert Decimal(pot["held"]["usd"]) == Decimal(pot["uncertain"]["usd"]) == 0, pot
    counts = "".join(f"{endings[name]:>10}" for name in ("answered", "refused", "errors"))
    return f"{limit_usd:>8}{bill:>10.4f}{counts}{seconds:>9.1f}"


async def added_latency(server: str, simulator: str, *, stream: bool, has_session: bool) -> str:
    headers = {"x-api-key": issue_token("solo"), "anthropic-version": "2023-06-01", "content-type": "application/json"}
    system = [{"type": "text", "text": INSTRUCTIONS, "cache_control": {"type": "ephemeral"}}]

    async def timed_ms(url: str, body: dict[str, Any], session: str) -> float:
        data, own = json.dumps(body), {"x-session-id": session} if has_session else {}
        start = time.perf_counter()
        async with http.post(f"{url}/v1/messages", data=data, headers=headers | own) as response:
            await response.read()
        return (time.perf_counter() - start) * 1000

    direct, through = [], []
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await set_limit(http, server, "user-daily", "50")
        for number in range(WARM_UP + SAMPLES):
            body, session = question(f"Where is order {number}?", stream=stream), f"{stream}-{number // 5}"
            direct.append(await timed_ms(simulator, body | {"model": MODEL_ID, "system": system}, session))
            through.append(await timed_ms(server, body, session))
    added = quantiles([ours - theirs for ours, theirs in zip(through, direct, strict=True)][WARM_UP:], n=100)
    return f"{added[49]:>9.2f}{added[98]:>9.2f}"


def fsync_ms(folder: str) -> float:
    times = []
    with open(f"{folder}/probe", "wb", buffering=0) as file:
        for _ in range(100):
            file.write(bytes(4096))
            start = time.perf_counter()
            os.fsync(file.fileno())
            times.append((time.perf_counter() - start) * 1000)
    return median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SYMLOOP_KEY_DIR=folder, SYMLOOP_ADMIN_KEY=ADMIN["x-admin-key"])
        print(f"{STREAMS} concurrent streams of {TURNS} turns, on SQLite. Dollars are simulated.")
        print(f"{'limit $':>8}{'billed $':>10}{'answered':>10}{'refused':>10}{'errors':>10}{'seconds':>9}")
        # Under the tight limit the holds cannot all be open at once, so there the model does not wait for them.
        for limit_usd, opening in (("50", "together"), (TIGHT_USD, "in turn")):
            store = f"sqlite:///{folder}/streams-{limit_usd}.db"
            with servers(store) as urls:
                print(asyncio.run(streams(*urls, limit_usd, opening)))
            report = asyncio.run(open_store(store).verify())
            assert report.ok, report.problem

        print(f"\nAdded latency for one client, {SAMPLES} requests each.")
        print(f"{'store':<8}{'request':<24}{'p50 ms':>9}{'p99 ms':>9}{'one fsync, ms':>16}")
        for name, store in (("memory", "memory"), ("SQLite", f"sqlite:///{folder}/latency.db")):
            with servers(store) as urls:
                for stream, has_session in ((False, False), (True, False), (True, True)):
                    request = ("streamed" if stream else "whole") + ", X-Session-Id" * has_session
                    figures = asyncio.run(added_latency(*urls, stream=stream, has_session=has_session))
                    print(f"{name:<8}{request:<24}{figures}{fsync_ms(folder):>16.2f}")


if __name__ == "__main__":
    main()
