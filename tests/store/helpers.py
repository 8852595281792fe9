import asyncio
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from symloop.budget import HoldRequest, Scope, Settlement
from symloop.money import NOTHING, Amount
from symloop.store import MemoryStore, SessionKey, Store
from symloop.store.migrations import MIGRATIONS

KEY = SessionKey("alice", "chat")
PICO_PER_TOKEN = 10**6


def cost(tokens):
    return Amount(tokens * PICO_PER_TOKEN, tokens)


def ask(*budgets, tokens=10, output=(0, 0), user="alice", run="run", now=0.0, **fields):
    """`tokens` of input and between `output[0]` and `output[1]` of output, at $1 a million."""
    pots = tuple(budget.pot(Scope(run, "session", user, durable=False), now) for budget in budgets)
    plain = HoldRequest(
        os.urandom(8).hex(), pots, "model", "step", cost(tokens), cost(1), *output[::-1], NOTHING, body_hash
    )
    return plain._replace(**fields)


def body_hash(output_tokens):
    return f"{output_tokens:064x}"


def settled(tokens):
    return Settlement("settled", cost(tokens))


async def spend(store, *budgets, tokens=10, **fields):
    return await store.settle(await store.reserve(ask(*budgets, tokens=tokens, **fields)), settled(tokens))


async def open_chat(store, key=KEY, create=True, wait_s=20, **options):
    return await store.open_session(key, agent="Support", create=create, wait_s=wait_s, **options)


async def kinds(store):
    return [entry.fields["kind"] async for entry in store.export()]


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.005)


async def in_line(store, waiting):
    """Start something that has to wait, and return its task once it has joined a line."""

    def waiters():
        return {turn for line in list(store._queues.by_key.values()) for turn in line}

    async def joined():
        assert not task.done(), task.result()
        return waiters() - before

    before, task = waiters(), asyncio.create_task(waiting)
    await until(joined)
    await store.ping()
    return task


def new_store(url):
    """A store that shares nothing with others but the database, as another process's would."""
    if url == "memory":
        return MemoryStore()
    if url.startswith("sqlite"):
        from symloop.store.backends.sqlite import SQLiteBackend

        return Store(SQLiteBackend(url.removeprefix("sqlite:///"), migrations=MIGRATIONS))
    from symloop.store.backends.postgres import PostgresBackend

    return Store(PostgresBackend(url, migrations=MIGRATIONS))


def sql(url, *statements):
    """Go behind the store's back."""
    if url.startswith("sqlite"):
        import sqlite3

        db = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        db = psycopg.connect(url, autocommit=True)
    with closing(db):
        for statement in statements:
            cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def child(role, url, *arguments):
    """A process in one of the roles of child.py."""
    command = [sys.executable, "-m", "tests.store.child", role, url, *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def said(process):
    return (await asyncio.to_thread(process.stdout.readline)).strip()
