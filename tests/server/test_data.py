"""What the server stores for a user, how much, for how long, and how the admin ends their access."""

import asyncio
import time

import pytest

from symloop import CachePolicy, ConfigError
from symloop.cli import main
from symloop.server import create_app
from symloop.server.revocations import Revocations
from symloop.simulator import Call
from symloop.store import MemoryStore, open_store
from tests.server.kit import ADMIN, SETTINGS, as_user, in_process, on, serving
from tests.server.served import Plain, Shop


async def sessions_of(site, user="ann"):
    return [each["id"] for each in (await site.get("/api/sessions", headers=as_user(user))).json()["sessions"]]


async def test_a_refused_request_stores_nothing(sim):
    store = MemoryStore()
    async with in_process(sim, store=store) as site:
        await site.ask("One?", session="old")
        before = await store.stored_bytes("ann")
        await site.put("/api/budgets/user-daily", json={"usd": 0, "user": "ann"}, headers=ADMIN)
        for contents, session in (
            (["Two?"], "old"),
            (["One?"], "new"),
            (["One?", "A.", "Two?"], "new"),
            (["One?"], None),
        ):
            assert (await site.ask(*contents, session=session)).status_code == 402
        assert (await sessions_of(site), await store.stored_bytes("ann")) == (["old"], before)


async def test_a_conversation_without_an_id_leaves_none_of_its_text_in_the_store(sim, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/server.db")
    async with in_process(sim, store=store) as site:
        await site.ask("A private matter", system="".join(map(str, range(20_000))))
        ((_, bookmark),) = await store.list_documents(("user", "ann"))
        assert await store.stored_bytes("ann") < 5000 and "private" not in str(bookmark)
    await store.close()


async def test_a_402_says_which_budget_what_is_left_what_was_needed_and_when_it_resets(site, sim):
    await site.put("/api/budgets/server-daily", json={"usd": "0.0001"}, headers=ADMIN)
    for path in ("/v1/messages", "/v1/chat/completions"):
        error = (await site.ask("Hello", path=path)).json()["error"]
        details = error["details"]
        assert (details["budget"], details["left"]["usd"]) == ("server-daily", "0.0001")
        assert details["resets_at"] == sim.clock.now() // 86400 * 86400 + 86400
        assert all(text in error["message"] for text in ("server-daily", "$0.0001", details["needed"]["usd"], "resets"))


async def test_a_user_over_the_quota_stores_no_more_until_they_delete_something(sim):
    text = "word " * 12_000
    async with in_process(sim, storage_quota_mib=0.1) as site:
        assert (await site.ask(text, session="one")).status_code == 200
        for contents, session in (([text], "one"), ([text], "two"), ([text, "A.", "Hi"], "two")):
            refused = await site.ask(*contents, session=session)
            assert refused.status_code == 413 and "quota is 0.1" in refused.text
        assert await sessions_of(site) == ["one"]
        assert (
            (await site.ask(text)).status_code == (await site.ask(text, user="bob", session="one")).status_code == 200
        )
        await site.delete("/api/sessions/one", headers=as_user())
        assert (await site.ask(text, session="two")).status_code == 200


async def test_a_paid_reply_that_waits_for_approval_is_kept_at_the_quota_and_no_other_is_bought(sim):
    sim.script = [Call("refund", {"order": 7})]
    async with in_process(sim, on(sim, Shop), storage_quota_mib=0.01) as site:
        replies = [await site.ask("word " * 4000, model="shop") for _ in range(2)]
        assert [reply.status_code for reply in replies] == [200, 413]
        assert len(await sessions_of(site)) == len(sim.requests) == 1


async def test_sessions_past_the_retention_period_are_deleted(sim, monkeypatch):
    store, now = MemoryStore(), time.time()
    async with in_process(sim, store=store) as site:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now - 31 * 86400)
            await on(sim, Plain, store=store).run("Hello", session="old", user="ann")
        await site.ask("Hello", session="new")
    async with in_process(sim, store=store, retention_days=30) as site, asyncio.timeout(60):
        while (left := await sessions_of(site)) == ["new", "old"]:
            await asyncio.sleep(0.01)
    assert left == ["new"]


@pytest.mark.parametrize("setting", [{"retention_days": 0}, {"retention_days": "30d"}, {"storage_quota_mib": None}])
def test_a_retention_or_quota_that_is_no_number_above_zero_is_refused(sim, setting):
    with pytest.raises(ConfigError, match="above zero"):
        create_app([on(sim, Plain)], "memory", **setting)


async def test_deleting_a_user_leaves_only_their_charges_and_stops_their_keep_alives(sim):
    store = MemoryStore()
    async with in_process(sim, on(sim, Shop, cache=CachePolicy("ladder", keep_alive=True)), store=store) as site:
        sim.script = [Call("refund", {"order": 7}), "Hi.", Call("lookup", {"order": 7}), "A."]
        await site.ask("Refund it.", model="shop", session="talk", system="Be kind.")
        await site.ask("For bob.", model="shop", session="talk", user="bob")
        await site.ask("One?", model="shop")
        await site.put(SETTINGS, json={"ttl": "1h"}, headers=as_user())
        assert (await site.delete("/api/users/data?user=ann", headers=ADMIN)).json() == {"deleted_sessions": 1}
        assert (await store.stored_bytes("ann"), await sessions_of(site, "bob")) == (0, ["talk"])
        await sim.clock.sleep(300)
        assert [request.prompt for request in sim.requests[4:]] == ["For bob."]
        await site.ask("One?", "A.", "Two?", model="shop")
        assert b"tool_result" not in sim.requests[-1].raw
        assert (await site.pot())["spent"] == sim.bill


async def test_revoking_ends_a_users_tokens_on_every_replica_and_later_tokens_work(sim):
    store, old, others = MemoryStore(), as_user("ann", "acme"), as_user("ann")

    async def statuses(site, *credentials):
        return [(await site.get(SETTINGS, headers=headers)).status_code for headers in credentials]

    async with in_process(sim, store=store) as site:
        assert await statuses(site, old) == [200]
        await site.delete("/api/users/tokens", params={"user": "acme/ann"}, headers=ADMIN)
        await site.delete("/api/users/data", params={"user": "acme/ann"}, headers=ADMIN)
        assert await statuses(site, old, as_user("ann", "acme"), others) == [401, 200, 200]
        assert "revoked" in (await site.get(SETTINGS, headers=old)).text
    async with in_process(sim, store=store) as replica:
        assert await statuses(replica, old) == [401]
        await replica.delete("/api/users/revocation", params={"user": "acme/ann"}, headers=ADMIN)
        assert await statuses(replica, old) == [200]
    assert await Revocations(store).revoked_at("acme/ann") is None


@pytest.mark.parametrize("session", ["talk", None])
async def test_an_approved_run_goes_on_with_its_clients_system_text_and_limit(site, sim, session):
    sim.script = [Call("refund", {"order": 7}), "Done."]
    asked = await site.ask("Refund it.", model="shop", session=session, system="Be kind.", max_tokens=500)
    details = asked.json()["symloop"]
    decisions = {details["approvals"][0]["id"]: True}
    await site.post(f"/api/sessions/{details['session']}/approvals", json={"decisions": decisions}, headers=as_user())
    assert (sim.requests[1].body["system"][-1]["text"], sim.requests[1].body["max_tokens"]) == ("Be kind.", 500)


def test_the_token_command_revokes(server, capsys):
    headers, store = as_user("gone"), f"sqlite:///{server.output.parent}/symloop/symloop.db"
    with pytest.raises(SystemExit):
        main(["token", "gone", "--revoke", "--store", store])
    assert "Revoked" in capsys.readouterr().out and server.get(SETTINGS, headers=headers).status_code == 401


def test_revoking_in_a_store_that_no_server_uses_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["token", "gone", "--revoke"])
    assert "No server has used" in capsys.readouterr().err


def test_the_demo_keeps_a_store_of_its_own_which_it_seeds_once(tmp_path, environment):
    real_store = tmp_path / "real.db"
    with serving(tmp_path, "--demo", SYMLOOP_STORE=f"sqlite:///{real_store}", **environment) as demo:
        assert "simulated answer" in demo.ask("Hello", model="demo").json()["content"][0]["text"]
        before = demo.pot()
        demo.put("/api/budgets/server-daily", json={"usd": 0}, headers=ADMIN)
    with serving(tmp_path, "--demo", **environment) as demo:
        assert demo.pot() == before and before["spent"] > 0
        assert demo.ask("Hello", model="demo").status_code == 402
    said = demo.output.read_text()
    assert "simulated" in said and not real_store.exists() and ADMIN["x-admin-key"] not in said
