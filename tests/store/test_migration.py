"""Stores that symloop 0.1.0 wrote, as format_1/write.py dumped them."""

import asyncio
import json
import sqlite3
from contextlib import ExitStack, closing
from decimal import Decimal
from pathlib import Path

import pytest

from symloop import Agent, Budget, Preferences, tool
from symloop.budget import Exhausted, Scope
from symloop.budget.correction import Correction, correction_key
from symloop.clock import VirtualClock
from symloop.errors import StoreError
from symloop.money import to_usd
from symloop.providers import Anthropic
from symloop.session import decode
from symloop.simulator import Simulator
from symloop.store import SessionKey
from symloop.store.backends.postgres import _lock_id
from tests.store.helpers import ask, child, cost, said, spend, sql

pytestmark = pytest.mark.parametrize("url", ["sqlite", "postgres"], indirect=True)
DUMPS = Path(__file__).parent / "format_1"
INSTRUCTIONS = "Answer questions about orders, briefly and in plain words. " * 100


async def lookup(order: int) -> str:
    """Look up an order."""
    return f"Order {order} has shipped."


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded."


@pytest.fixture(autouse=True)
def old(url):
    """Loads the dump, and gives what its writer noted about it."""
    kind = "sqlite" if url.startswith("sqlite") else "postgres"
    dump = (DUMPS / f"{kind}.sql").read_text("utf-8")
    if kind == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(f"PRAGMA journal_mode = WAL; {dump}")
    else:
        sql(url, dump)
    return json.loads((DUMPS / "facts.json").read_text())[kind]


def version(url):
    return sql(url, "SELECT version FROM symloop_schema")


async def verified(store, old):
    return await store.verify(keys=[old["public_key"], store.backend.keys.public()], head=old["head"])


async def test_sessions_go_on_with_a_cache_read_and_the_old_head_verifies(store, url, old):
    entries = sql(url, "SELECT * FROM symloop_entries ORDER BY position")
    sim = Simulator(lambda request: "Yes.", clock=VirtualClock(old["now"]))
    await sim.anthropic().messages.create(**old["last_request"] | {"stream": False}, timeout=10)
    agent = Agent(
        name="support",
        model=Anthropic("claude-sonnet-5-6", sim.anthropic()),
        instructions=INSTRUCTIONS,
        tools=[lookup, refund],
        clock=sim.clock,
        store=store,
        budget=Budget(usd=200, name="team", period="month"),
    )
    result = await agent.run("Really?", session="chat", user="ann")
    assert sim.requests[1].read_tokens == sim.requests[0].write_tokens > 1000
    assert (len(result.session.messages), list(result.misses)) == (8, [])
    approved = await agent.resume("refund/7", user="bob", approvals={old["approval"]: True})
    assert [result.text for result in approved.session.messages[2].results] == ["Refunded."]
    assert (await store.limits("team"))[0].limit_pico == 250 * 10**12  # The operator's top-up stands.
    assert (await verified(store, old)).problem is None
    assert sql(url, "SELECT * FROM symloop_entries ORDER BY position")[: len(entries)] == entries


async def test_limits_spending_holds_and_documents_are_all_there(store, old):
    limits = [(each.name, each.user, each.limit_pico) for each in await store.limits("each")]
    assert limits == [("each", None, 10**12), ("each", "ann", 3 * 10**12)]
    (team, *_) = (each for each in await store.balances(name="team", past=True) if each.spent.tokens)
    assert team.spent.usd == Decimal(old["bill_usd"])
    holds = [(hold.id, hold.reason, hold.user) for hold in await store.holds(uncertain=True)]
    assert holds == [("left-open", "process_died", "alice"), ("uncertain", "timeout", "alice")]
    assert (await Preferences(store).get(user="cy")).to_json() == {"strategy": "prefix"}
    assert (await Preferences(store).get(user="bob", session="refund/7")).to_json() == {"strategy": "off"}
    learned, correction = await store.get_documents(("learned", "support"), correction_key("anthropic:other"))
    assert learned["adaptive"]
    assert Correction.from_json(correction) == Correction(1.5, extra_input_tokens=20, extra_output_tokens=8)
    listed = [(info.title, info.is_waiting, info.size_bytes > 0) for info in await store.list_sessions()]
    assert listed == [("Where is order 7?", False, True), ("Refund order 7, s'il vous plaît", True, True)]
    assert len(await store.list_documents(("session", "bob"))) == 2
    await store.delete_session(SessionKey("bob", "refund/7"))
    assert await store.list_documents(("session", "bob")) == []


async def test_old_spending_is_in_the_report_and_can_be_reconciled(store, old):
    await store.reconcile("uncertain", usd="0.000001", tokens=1)
    by_user = {line.value: line for line in await store.spend("user")}
    assert to_usd(by_user["ann"].spent_pico + by_user["bob"].spent_pico) == Decimal(old["bill_usd"])
    assert (by_user["alice"].calls, by_user["alice"].spent, by_user["alice"].uncertain) == (3, cost(5), cost(10))
    assert [(line.value, line.calls) for line in await store.spend("agent")] == [(None, 7)]


async def test_what_a_user_spent_before_the_upgrade_counts_until_its_period_ends(store, old):
    def request(now):
        scope = Scope("run", "session", "ann", durable=True, agent="support", declared=True)
        return ask(tokens=400, pots=(Budget(usd="0.002", per="user", period="day").pot(scope, now),))

    with pytest.raises(Exhausted, match="of agent 'support'"):
        await store.reserve(request(old["now"]))
    assert (await store.reserve(request(old["now"] + 86400))).amount == cost(400)
    assert (await verified(store, old)).problem is None


async def test_a_cache_hint_that_cannot_be_read_is_dropped_and_a_damaged_row_stays_damaged(store, url):
    step = "FROM symloop_records WHERE position = 3 AND uid = (SELECT min(uid) FROM symloop_records)"
    ((uid, data),) = sql(url, f"SELECT uid, data {step}")
    broken = json.dumps(json.loads(data) | {"planner": {"sent": [1]}}, separators=(",", ":")).encode().hex()
    blob = f"x'{broken}'" if url.startswith("sqlite") else f"decode('{broken}', 'hex')"
    sql(
        url,
        f"UPDATE symloop_records SET data = {blob} WHERE position = 3 AND uid = '{uid}'",
        "UPDATE symloop_rows SET value = '[1]' WHERE key = 'limit/each/ann'",
    )
    (info,) = (info for info in await store.list_sessions() if info.uid == uid)
    assert decode((await store.read_session(info.key))[3]).usage.input_tokens > 1000
    with pytest.raises(StoreError, match="'limit/each/ann' is damaged"):
        await store.limits("each")


async def test_processes_that_start_together_migrate_once(store, url, old):
    with ExitStack() as stack:
        processes = [stack.enter_context(child("count_calls", url)) for _ in range(3)]
        assert [await said(process) for process in processes] == ["7"] * 3
    assert version(url) == [(2,)]


async def test_a_process_that_is_killed_while_it_migrates_leaves_the_old_format(store, url, old):
    rows = sql(url, "SELECT * FROM symloop_rows ORDER BY key")
    with child("stall_in_migration", url) as process:
        assert await said(process) == "migrated, but not committed"
    assert (version(url), sql(url, "SELECT * FROM symloop_rows ORDER BY key")) == ([(1,)], rows)
    assert (await verified(store, old)).problem is None


async def test_it_refuses_to_migrate_beside_a_live_writer_of_the_old_format(store, url, short_grace):
    with ExitStack() as alive:
        if url.startswith("sqlite"):
            await said(alive.enter_context(child("lock_writer_file", url)))
        else:
            import psycopg

            db = alive.enter_context(psycopg.connect(url, autocommit=True))
            db.execute("INSERT INTO symloop_writers VALUES ('old', now())")
            db.execute("SELECT pg_advisory_lock(%s)", [_lock_id("writer old")])
        with pytest.raises(StoreError, match="older symloop is still writing"):
            await store.ping()
        assert version(url) == [(1,)]
    await spend(store)
    assert version(url) == [(2,)]


async def test_an_old_process_that_had_only_read_cannot_write_after_the_migration(store, url):
    await store.ping()
    with pytest.raises(Exception, match=r"5 columns|not-null"):
        await asyncio.to_thread(sql, url, "INSERT INTO symloop_rows VALUES ('open/late', '[]', NULL)")


async def test_fields_that_a_later_version_adds_are_ignored_and_a_later_format_is_refused(store, url):
    before = await store.limits(), await store.list_sessions()
    sql(url, """UPDATE symloop_rows SET value = replace(value, '{"v":2,', '{"v":2,"later":[1],')""")
    assert (await store.limits(), await store.list_sessions()) == before
    step = (await store.read_session(SessionKey("ann", "chat")))[3]
    assert decode(step.replace(b'"usage":{', b'"later":1,"usage":{"later":1,')) == decode(step)
    with pytest.raises(StoreError, match="newer symloop"):
        decode(step.replace(b'"v":2}', b'"v":3}'))
    sql(url, """UPDATE symloop_rows SET value = replace(value, '"v":2', '"v":3')""")
    with pytest.raises(StoreError, match="newer symloop"):
        await store.limits()
