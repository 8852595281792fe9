"""What other processes do in the tests."""

import asyncio
import multiprocessing
import random
import resource
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from symloop.budget import Budget, Exhausted
from symloop.errors import StoreError
from symloop.store import Append, open_store
from symloop.store.backends import workers
from symloop.store.backends.writer_files import WriterFiles
from symloop.store.migrations import MIGRATIONS
from tests.store.helpers import ask, open_chat, settled, spend


async def hold(store):
    """Hold 60 of 100 tokens and a session, for ever."""
    lease = await open_chat(store)
    await store.reserve(ask(Budget(tokens=100, name="team"), tokens=60), Append(lease, 0, [b"asked"]))
    print("holding", flush=True)
    await asyncio.Event().wait()


async def drain(store, limit, runs):
    """Spend until the budget is gone, printing each bill before it is settled, as a provider would know it first."""
    budgets = [Budget(tokens=int(limit), name="team"), Budget(tokens=10**9, name="company")]

    async def run(chance):
        with suppress(Exhausted):
            while True:
                with suppress(StoreError):
                    held = await store.reserve(ask(*chance.sample(budgets, 2), output=(1, 40)))
                    billed = chance.randint(held.amount.tokens // 2, held.amount.tokens)
                    sys.stdout.write(f"{billed}\n")
                    sys.stdout.flush()
                    await asyncio.sleep(chance.random() / 200)
                    await store.settle(held, settled(billed))

    await asyncio.gather(*(run(random.Random(seed)) for seed in range(int(runs))))


async def fork(store):
    """Use one store before a fork, in the children and after."""
    budget = Budget(tokens=100, name="team")
    held = await store.reserve(ask(budget))
    context = multiprocessing.get_context("fork")
    forks = [context.Process(target=lambda: asyncio.run(spend(store, budget))) for _ in range(2)]
    for process in forks:
        process.start()
    await store.settle(held, settled(10))
    for process in forks:
        process.join()
    print([process.exitcode for process in forks])


async def count_calls(store):
    print(sum(line.calls for line in await store.spend()))


async def stall_in_migration(store):
    migrate = MIGRATIONS[2]

    def stall(connection):
        migrate(connection)
        print("migrated, but not committed", flush=True)
        threading.Event().wait()

    MIGRATIONS[2] = stall
    await store.ping()


async def lock_writer_file(store):
    """Show life as a writer of any format does, without opening the database."""
    WriterFiles(Path(store.where)).announce("old")
    print("alive", flush=True)
    await asyncio.Event().wait()


async def settle_and_exit(store):
    """Take a hold, and on SIGTERM try briefly to settle it."""
    workers.STOP_PATIENCE_S, told_to_exit = 0.1, asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_exit.set)
    held = await store.reserve(ask(Budget(tokens=100, name="team")))
    print("holding", flush=True)
    await told_to_exit.wait()
    with suppress(TimeoutError):
        await asyncio.wait_for(store.settle(held, settled(4)), 0.05)


async def fill_the_disk(store):
    """Settle with a long reply while no file may grow, and then make room."""
    team = Budget(tokens=100, name="team")
    lease, held = await open_chat(store), await store.reserve(ask(team))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    room = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, room[1]))
    settling = asyncio.create_task(store.settle(held, settled(4), Append(lease, 0, [b"reply" * 100_000])))
    (refusal,) = await asyncio.gather(store.reserve(ask(team)), return_exceptions=True)
    await asyncio.wait([settling], timeout=0.3)
    print(type(refusal).__name__, "done" if settling.done() else "still waiting", sep="\n", flush=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, room)
    await settling


if __name__ == "__main__":
    role, url, *arguments = sys.argv[1:]
    asyncio.run(globals()[role](open_store(url), *arguments))
