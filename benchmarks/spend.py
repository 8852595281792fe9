"""How long the spend report, the operator's lists and the migration from format 1 take on a large SQLite store.

python -m benchmarks.spend [--entries 1000000]
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.ledger import ENDING, OUTPUT_TOKEN, PROMPT
from symloop.budget import Budget, HoldRequest, Scope
from symloop.money import NOTHING
from symloop.store import Append, SessionKey, SessionSummary, Store, open_store

USERS, TENANTS, DAYS, CALLS_A_SESSION = 1000, 50, 90, 10
MODELS = ("anthropic:claude-sonnet-5-6", "anthropic:claude-haiku-4-5", "openai:gpt-5.6")
FORMAT_1 = Path(__file__).parents[1] / "tests" / "store" / "format_1" / "sqlite.sql"


async def converse(store: Store, budget: Budget, chance: random.Random) -> None:
    number, session = chance.randrange(USERS), os.urandom(12).hex()
    user, tags = f"user{number}@example.com", {"tenant": f"tenant{number % TENANTS}"}
    lease = await store.open_session(SessionKey(user, session), agent="support", create=True, wait_s=0)
    for _ in range(CALLS_A_SESSION):
        request = HoldRequest(
            id=os.urandom(12).hex(),
            pots=(budget.pot(Scope(run="", session=session, user=user, durable=True), time.time()),),
            model=chance.choice(MODELS),
            purpose="step",
            fixed=PROMPT,
            per_output_token=OUTPUT_TOKEN,
            max_output_tokens=4096,
            min_output_tokens=256,
            keep_free=NOTHING,
            request_hash="{:064x}".format,
            agent="support",
            user=user,
            session=session,
            tags=tags,
        )
        await store.settle(await store.reserve(request), ENDING)
    summary = SessionSummary(title=f"Where is order {chance.randrange(10**5)}?", cost_pico=0, is_waiting=False)
    await store.close_session(lease, Append(lease, 0, [b"{}"], summary=summary))


async def fill(store: Store, entries: int) -> None:
    """Sessions of random users, spread evenly over the last days."""
    budget, chance, now = Budget(usd=1000, name="daily", per="user", period="day"), random.Random(1), time.time
    for day in reversed(range(DAYS)):
        with mock.patch("time.time", lambda day=day: now() - day * 86400):
            sessions = -(-entries // (2 * CALLS_A_SESSION * DAYS))
            await asyncio.gather(*(converse(store, budget, chance) for _ in range(sessions)))


async def timed(what: str, work: Awaitable[Any]) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    await work
    print(f"{what:<48}{time.perf_counter() - wall:>8.3f} s{time.process_time() - cpu:>8.3f} s of CPU", flush=True)


async def reports(url: str, entries: int) -> None:
    store, user = open_store(url), "user7@example.com"
    await fill(store, entries)
    for by in ("model", "day", "tenant", "user", "session"):
        await timed(f"spend by {by}", store.spend(by))
    await timed("one user's spend by session", store.spend("session", user=user))
    await timed("today's balances of all users", store.balances(name="daily", limit=None))
    await timed("a page of everyone's sessions, and their count", store.find_sessions())
    await timed("a search of one user's sessions", store.find_sessions(user, text="order 1"))
    await timed("one user's stored bytes", store.stored_bytes(user))
    await store.close()
    command = [sys.executable, "-m", "symloop", "spend", "--by", "tenant", "--json", "--store", url]
    await timed("`symloop spend --by tenant`", asyncio.to_thread(subprocess.check_output, command))


def write_format_1(path: Path, entries: int) -> int:
    """The test's store of format 1, with one session and its calls repeated. Returns the number of sessions."""
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(f"PRAGMA journal_mode = WAL; {FORMAT_1.read_text('utf-8')}")
        calls = db.execute("SELECT body, signature FROM symloop_entries WHERE body LIKE '%user=ann/%'").fetchall()
        row = json.loads(db.execute("SELECT value FROM symloop_rows WHERE key = 'session/ann/chat'").fetchone()[0])
        for number in range(sessions := entries // len(calls)):
            user, uid = f"user{number % USERS}", f"{number:024x}"
            copies = [(body.replace("=ann/", f"={user}/"), signature) for body, signature in calls]
            db.executemany("INSERT INTO symloop_entries (body, signature) VALUES (?, ?)", copies)
            value = json.dumps([*row[:3], user, uid, uid, *row[6:]])
            db.execute("INSERT INTO symloop_rows VALUES (?, ?, ?)", (f"session/{user}/{uid}", value, row[0]))
            copy_records = "INSERT INTO symloop_records SELECT ?, position, data FROM symloop_records WHERE uid = ?"
            db.execute(copy_records, (uid, row[5]))
    return sessions


async def main(entries: int, folder: Path) -> None:
    os.environ["SYMLOOP_KEY_DIR"] = str(folder)
    print(f"{entries:,} entries, {USERS:,} users, {TENANTS} tenants, {DAYS} days")
    await reports(f"sqlite:///{folder}/new.db", entries)
    for old_entries in (entries // 100, entries // 10):
        path = folder / f"old{old_entries}.db"
        sessions, old = write_format_1(path, old_entries), open_store(f"sqlite:///{path}")
        await timed(f"migrating {old_entries:,} entries, {sessions:,} sessions", old.ping())
        await old.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(parser.parse_args().entries, Path(scratch)))
