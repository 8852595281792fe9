"""Finding, measuring and deleting sessions."""

import sqlite3
from contextlib import closing

import pytest

from symloop.budget import Budget, Exhausted
from symloop.errors import ConfigError
from symloop.store import Append, MemoryStore, SessionKey, SessionSummary
from tests.store.helpers import KEY, ask, open_chat, spend, until


async def write(store, owner, session_id, record=b"text", title="", cost_pico=0, is_waiting=False):
    lease = await open_chat(store, SessionKey(owner, session_id))
    summary = SessionSummary(title, cost_pico, is_waiting)
    await store.close_session(lease, Append(lease, len(lease.records), [record], summary=summary))


async def ids(store, owner=None, **options):
    infos, total = await store.find_sessions(owner, **options)
    return [info.key.id for info in infos], total


async def test_sessions_are_searched_ordered_and_counted(store):
    await write(store, "ann", "a", title="Where is my Straße order?", cost_pico=9)
    await write(store, "ann", "b", title="100% refund", cost_pico=1, is_waiting=True)
    await write(store, "ann", "order/7", cost_pico=None)
    await write(store, "anna", "d", title="order")
    assert await ids(store, "ann", limit=1, offset=1) == (["b"], 3)
    assert await ids(store, "ann", text="ORDER") == (["order/7", "a"], 2)
    assert await ids(store, text="order STRASSE") == (["a"], 1)
    assert await ids(store, "ann", text="%") == await ids(store, waiting_only=True) == (["b"], 1)
    assert await ids(store, "ann", order="cost", limit=2) == (["a", "b"], 3)
    await write(store, "ann", "b", title="A summary of what came before")
    assert [(info.title, info.is_waiting) for info in await store.list_sessions("ann", 1)] == [("100% refund", False)]


async def test_a_users_data_is_measured_and_deleted_without_touching_anothers(store, monkeypatch):
    monkeypatch.setattr("symloop.store.sessions.catalog.DELETED_PER_COMMIT", 2)
    for user in ("ann", "anna"):
        for session_id in "abc":
            await write(store, user, session_id, b"x" * 10_000)
        await store.put_documents({("user", user): {}, ("user", user, "b", "1"): 1, ("session", user, "gone"): 2})
    assert 30_000 < await store.stored_bytes("ann") == await store.stored_bytes("anna") < 33_000
    assert await store.delete_user("ann") == 3
    assert (await store.stored_bytes("ann"), await ids(store)) == (0, (["c", "b", "a"], 3))
    assert await store.list_documents(("user",)) == [(("user", "anna"), {}), (("user", "anna", "b", "1"), 1)]
    assert await store.list_documents(("user",), after=("user", "anna")) == [(("user", "anna", "b", "1"), 1)]


async def test_retention_spares_recent_sessions_and_those_in_use(store):
    await write(store, "ann", "old")
    await write(store, *KEY)
    await open_chat(store)
    assert [await store.delete_sessions(older_than_s=age_s) for age_s in (3600, 0)] == [0, 1]
    assert await ids(store) == ([KEY.id], 1)
    with pytest.raises(ConfigError, match="Say which"):
        await store.delete_sessions()


async def test_a_refused_request_can_leave_nothing_behind(store):
    lease = await open_chat(store)
    with pytest.raises(Exhausted):
        await store.reserve(ask(Budget(tokens=0)), Append(lease, 0, [b"paste"]), log_if_refused=False)
    await store.close_session(lease, drop_if_empty=True)
    assert await store.stored_bytes(KEY.owner) == 0


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_deleted_text_leaves_the_log_file_too_even_if_a_reader_delays_that(store, tmp_path, monkeypatch):
    monkeypatch.setattr("symloop.store.backends.sqlite.ERASE_RETRY_S", 0.01)
    monkeypatch.setattr("symloop.store.backends.sqlite.LOCK_WAIT_S", 0.05)

    async def is_gone():
        return not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("ledger.db*") if path.is_file())

    await write(store, "ann", "a", b"SECRET " * 2000, title="SECRET")
    await store.delete_session(SessionKey("ann", "a"))
    assert await is_gone()
    await write(store, "ann", "b", b"SECRET " * 2000, title="SECRET")
    with closing(sqlite3.connect(store.where, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM symloop_rows")
        await store.delete_user("ann")
    await until(is_gone)


async def test_the_memory_store_drops_its_oldest_sessions_past_its_size_and_says_so(caplog):
    store = MemoryStore(max_session_bytes=20_000)
    in_use = await open_chat(store)
    await store.append(Append(in_use, 0, [b"x" * 1000]))
    for number in range(50):
        await write(store, "ann", str(number), b"x" * 1000)
    kept, total = await ids(store)
    assert (kept[0], kept[-1], 8 <= total <= 12) == ("49", KEY.id, True)
    assert "memory_store_dropped_sessions" in caplog.text


async def test_the_memory_store_keeps_the_daily_pots_of_the_last_week_only():
    store, budget = MemoryStore(), Budget(tokens=99, name="daily", per="user", period="day")
    for day in range(30):
        await spend(store, budget, now=day * 86400)
    assert len(await store.balances(past=True)) == 8
    assert (await store.verify()).ok
