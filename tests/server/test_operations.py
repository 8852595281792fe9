"""What the admin sees and does: budgets, holds, metrics and activity."""

import asyncio
from decimal import Decimal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from symloop.cache import Cause
from symloop.clock import SYSTEM_CLOCK
from symloop.models import Prices
from symloop.providers import Anthropic
from symloop.server.routes.overview import TITLE_AND_REMEDY
from symloop.simulator import Fault
from tests.kit import MODEL_ID
from tests.server.kit import ADMIN, as_user, in_process, on
from tests.server.served import Plain


async def test_a_new_installation_has_finite_daily_budgets(site):
    limits = (await site.get("/api/budgets", headers=ADMIN)).json()["limits"]
    assert [(each["name"], each["per"], each["period"], Decimal(each["usd"])) for each in limits] == [
        ("server-daily", None, "day", 50),
        ("user-daily", "user", "day", 5),
    ]
    for name, body, status in (
        ("typo", {"usd": 1}, 404),
        ("user-daily", {"usd": -1}, 400),
        ("user-daily", {"usd": None}, 400),
    ):
        assert (await site.put(f"/api/budgets/{name}", json=body, headers=ADMIN)).status_code == status


async def test_concurrent_streams_overspend_nothing(site, sim):
    await site.put("/api/budgets/server-daily", json={"usd": "0.03"}, headers=ADMIN)
    sim.script = lambda request: "word " * 200
    responses = await asyncio.gather(*(site.ask("Hello", user=f"user-{n}", stream=True) for n in range(20)))
    assert {response.status_code for response in responses} == {200, 402}
    assert await site.pot() == {"spent": sim.bill, "held": 0, "uncertain": 0}
    assert sim.bill <= Decimal("0.03")


async def test_the_admin_reconciles_an_uncertain_charge(site, sim):
    sim.script = [Fault.disconnect()]
    assert (await site.ask("Hello")).headers["x-should-retry"] == "true"
    (hold,) = (await site.get("/api/holds?uncertain=true", headers=ADMIN)).json()["holds"]
    assert (await site.pot())["uncertain"] == Decimal(hold["usd"]) >= sim.bill
    await site.post(f"/api/holds/{hold['id']}/reconcile", json={"usd": str(sim.bill)}, headers=ADMIN)
    assert await site.pot() == {"spent": sim.bill, "held": 0, "uncertain": 0}
    (own,) = (await site.get("/api/user/budgets", headers=as_user())).json()["balances"]
    assert Decimal(own["spent"]["usd"]) == sim.bill


async def test_the_providers_retry_after_is_passed_on(site, sim):
    sim.script = [Fault.status(429, retry_after_s=7)]
    response = await site.ask("Hello")
    assert (response.status_code, response.headers["retry-after"]) == (503, "7")


async def test_metrics_agree_with_the_provider(site, sim):
    for system in ("One.", "One.", "Another."):
        await site.ask("A private matter", session="talk", system=system)
    text = (await site.get("/metrics", headers={"authorization": f"Bearer {ADMIN['x-admin-key']}"})).text
    samples = {sample.name: sample for family in text_string_to_metric_families(text) for sample in family.samples}
    for name, field in {
        "cache_read_tokens": "read_tokens",
        "cache_write_tokens": "write_tokens",
        "input_tokens": "input_tokens",
        "output_tokens": "output_tokens",
        "cost_usd": "cost",
    }.items():
        sample = samples[f"symloop_{name}_total"]
        assert sample.labels == {"provider": "anthropic", "model": MODEL_ID}
        assert 0 < sample.value == pytest.approx(float(sum(getattr(request, field) for request in sim.requests)))
    misses = samples["symloop_cache_misses_total"]
    assert (misses.value, misses.labels["model"]) == (1, MODEL_ID) and "changed" in misses.labels["cause"]
    assert samples["symloop_call_duration_seconds_count"].value == 3
    assert not any(word in text for word in ("private", "ann", "talk"))


async def test_savings_are_the_bill_without_caching_less_the_bill(site, sim):
    async def bill_of_a_conversation(enabled):
        before = sim.bill
        for _ in range(3):
            await site.ask("Hello", session=str(enabled), prompt_caching_enabled=enabled)
        return sim.bill - before

    without = await bill_of_a_conversation(False)
    await sim.clock.sleep(3600)
    cached = await bill_of_a_conversation(True)
    hours = (await site.get("/api/activity", headers=ADMIN)).json()["buckets"][-2:]
    assert [(hour["calls"], Decimal(hour["cost_usd"]), Decimal(hour["saved_usd"])) for hour in hours] == [
        (3, without, 0),
        (3, cached, without - cached),
    ]
    days = (await site.get("/api/activity?by=day", headers=ADMIN)).json()["buckets"]
    assert sum(Decimal(day["cost_usd"]) for day in days) == sim.bill


async def test_savings_use_a_providers_own_prices(sim):
    flat = Anthropic(
        MODEL_ID, sim.anthropic(), prices=Prices.per_million(input=1, output=1, cache_write={"5m": 1, "1h": 1})
    )
    async with in_process(sim, on(sim, Plain, model=flat)) as site:
        await site.ask("Hello", prompt_caching_strategy="ladder")
        hour = (await site.get("/api/activity", headers=ADMIN)).json()["buckets"][-1]
    assert (Decimal(hour["cost_usd"]), Decimal(hour["saved_usd"])) == (Decimal(sim.billed_tokens) / 10**6, 0)


async def test_the_overview_agrees_with_the_budgets_and_the_bill_after_an_invoice(sim):
    sim.script = ["One.", "Two.", Fault.disconnect(), Fault.disconnect()]
    async with in_process(sim, on(sim, Plain, clock=SYSTEM_CLOCK)) as site:
        for user, tenant in (("ann", "acme"), ("bob", None), ("ann", "acme"), ("bob", None)):
            await site.ask("Hello", user=user, tenant=tenant)
        uncertain = (await site.get("/api/uncertain?limit=1", headers=ADMIN)).json()
        assert (uncertain["total"], Decimal(uncertain["total_usd"])) == (2, (await site.pot())["uncertain"])
        invoice = {"usd": str(sim.bill), "model": uncertain["models"][0], "since": uncertain["since"]}
        assert (await site.post("/api/uncertain/reconcile", json=invoice, headers=ADMIN)).json()["charges"] == 2
        overview = (await site.get("/api/overview?by=tenant", headers=ADMIN)).json()
        assert Decimal(overview["total"]["cost_usd"]) == (await site.pot())["spent"] == sim.bill
    assert {row["value"]: row["calls"] for row in overview["breakdown"]["rows"]} == {"acme": 2, None: 2}
    assert Decimal(overview["days"][-1]["cost_usd"]) == sim.bill


async def test_users_are_sorted_by_any_column(sim):
    async with in_process(sim, on(sim, Plain, clock=SYSTEM_CLOCK)) as site:
        for user in ("ann", "Bob", "Bob"):
            await site.ask("Hello", user=user, prompt_caching_enabled=False)
        await site.put("/api/budgets/user-daily", json={"usd": 9, "user": "cy"}, headers=ADMIN)
        for query, expected in {
            "sort=cost": "Bob ann cy",
            "sort=calls&order=asc": "cy ann Bob",
            "sort=user&order=asc": "ann Bob cy",
            "sort=limit": "cy Bob ann",
            "sort=left&offset=1": "ann Bob",
        }.items():
            users = (await site.get(f"/api/users?{query}", headers=ADMIN)).json()["users"]
            assert [each["user"] for each in users] == expected.split(), query


def test_every_cause_of_a_miss_has_a_title_and_a_remedy():
    assert TITLE_AND_REMEDY.keys() == set(Cause)
