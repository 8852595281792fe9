"""The contract for sessions and settings, on every store."""

import asyncio

import pytest

from symloop.budget import Budget, Exhausted
from symloop.errors import SessionError
from symloop.store import Append, SessionKey
from tests.store.helpers import KEY, ask, cost, in_line, open_chat, settled


async def test_records_come_back_byte_for_byte_from_the_checkpoint_or_from_what_is_known(store):
    records = [b"", b"\0\xff'?%s\\", "é".encode() * 100_000, *(b"%d" % number for number in range(600))]
    lease = await open_chat(store)
    await store.close_session(lease, Append(lease, 0, records, checkpoint=2))
    assert await store.read_session(KEY) == records
    for known, start in ((None, 2), ((lease.uid, 3), 3), ((lease.uid, 603), 603), (("other", 3), 2)):
        again = await open_chat(store, create=False, known=known)
        assert (again.uid, again.start, again.records) == (lease.uid, start, records[start:])
        await store.close_session(again)


async def test_sending_records_again_is_safe_and_a_gap_is_refused(store):
    lease = await open_chat(store)
    await store.append(Append(lease, 0, [b"a", b"b"]))
    await store.append(Append(lease, 1, [b"b", b"c"]))
    await store.append(Append(lease, 0, [b"a"]))
    with pytest.raises(SessionError, match="gap"):
        await store.close_session(lease, Append(lease, 4, [b"e"]))
    assert (await open_chat(store, wait_s=0)).records == [b"a", b"b", b"c"]


async def test_a_missing_session_is_not_created_unasked(store):
    with pytest.raises(SessionError, match="no session 'chat'"):
        await open_chat(store, create=False)
    assert await store.read_session(KEY) is None


async def test_writers_take_turns_in_order(store):
    async def write(record):
        lease = await open_chat(store)
        await store.close_session(lease, Append(lease, len(lease.records), [record]))

    first = await open_chat(store)
    with pytest.raises(SessionError, match="still in use"):
        await open_chat(store, wait_s=0.01)
    tasks = [await in_line(store, write(record)) for record in (b"1", b"2", b"3")]
    await store.close_session(first)
    await asyncio.gather(*tasks)
    assert await store.read_session(KEY) == [b"1", b"2", b"3"]
    with pytest.raises(SessionError, match="no longer held"):
        await store.append(Append(first, 3, [b"late"]))


async def test_a_cancelled_open_or_close_leaves_the_session_free(store):
    async def cancelled(operation):
        task = asyncio.create_task(operation)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    lease = await cancelled(open_chat(store)) or await open_chat(store, wait_s=0)
    await cancelled(store.close_session(lease, Append(lease, 0, [b"last"])))
    assert (await open_chat(store, wait_s=0)).records == [b"last"]


async def test_the_log_is_saved_before_waiting_and_when_the_hold_is_refused(store):
    budget, lease = Budget(tokens=15), await open_chat(store)
    with pytest.raises(Exhausted):
        await store.reserve(ask(budget, tokens=16), Append(lease, 0, [b"refused"]))
    first = await store.reserve(ask(budget))
    waiter = await in_line(store, store.reserve(ask(budget), Append(lease, 1, [b"waiting"])))
    assert await store.read_session(KEY) == [b"refused", b"waiting"]
    await store.settle(first, settled(1), Append(lease, 2, [b"reply"]))
    await waiter
    assert len(await store.read_session(KEY)) == 3


async def test_a_deleted_session_refuses_its_writer_but_the_money_is_settled(store):
    budget, lease = Budget(tokens=100), await open_chat(store)
    hold = await store.reserve(ask(budget), Append(lease, 0, [b"secret"]))
    await store.update_document(("session", *KEY), lambda _: {"enabled": False})
    assert [await store.delete_session(KEY), await store.delete_session(KEY)] == [True, False]
    reborn = await open_chat(store, wait_s=0)
    with pytest.raises(SessionError, match="was deleted"):
        await store.settle(hold, settled(7), Append(lease, 1, [b"reply"]))
    with pytest.raises(SessionError, match="was deleted"):
        await store.reserve(ask(budget), Append(lease, 1, [b"reply"]))
    (balance,) = await store.balances()
    assert (balance.spent, balance.held.tokens) == (cost(7), 0)
    assert (reborn.uid != lease.uid, await store.read_session(KEY)) == (True, [])
    assert await store.get_documents(("session", *KEY)) == [None]


async def test_owners_and_ids_never_collide_and_lists_are_newest_first(store):
    keys = [SessionKey(*parts) for parts in (("a", "b/c"), ("a/b", "c"), ("", "a"), ("a", "\0\ud800'%_" * 2000))]
    for key in keys:
        lease = await open_chat(store, key, wait_s=0)
        await store.append(Append(lease, 0, [b"one"]))
    assert [info.key for info in await store.list_sessions()] == keys[::-1]
    assert [info.key for info in await store.list_sessions("a", limit=1, offset=1)] == keys[:1]
    assert [(info.key, info.agent, info.length) for info in await store.list_sessions("")] == [(keys[2], "Support", 1)]


async def test_settings_change_atomically_and_none_deletes(store):
    await asyncio.gather(*(store.update_document(("count",), lambda count: (count or 0) + 1) for _ in range(50)))
    await store.update_document(("a", "b\0"), lambda _: {"z": 1.0, "a": "\0"})
    assert await store.get_documents(("count",), ("a", "b\0"), ("a/b\0",)) == [50, {"z": 1.0, "a": "\0"}, None]
    with pytest.raises(ZeroDivisionError):
        await store.update_document(("count",), lambda count: count / 0)
    assert await store.update_document(("a", "b\0"), lambda _: None) is None
    assert await store.get_documents(("count",), ("a", "b\0")) == [50, None]
