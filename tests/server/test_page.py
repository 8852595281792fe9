"""The page in headless Chromium, as a new operator and a new user would use it."""

import asyncio
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from symloop import Agent
from symloop.providers import Anthropic
from symloop.server.credentials import issue_token
from symloop.simulator import Simulator
from symloop.store import open_store
from tests.kit import MODEL_ID
from tests.server.browser import button, card, figure, first_cells, next_refresh, open_as, sign_in
from tests.server.kit import ADMIN, GLOBAL, SETTINGS, as_user, token_of
from tests.server.sample_data import USER

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def limit_form(page, name):
    return page.get_by_role("form", name=f"Limit of {name}")


def set_limit(demo, name, **body):
    demo.put(f"/api/budgets/{name}", json=body, headers=ADMIN).raise_for_status()


def own_pot(demo, user):
    return demo.get("/api/user/budgets", headers=as_user(user)).json()["balances"][0]


# The operator


def test_the_admin_finds_who_spent_most_raises_their_limit_and_restores_the_default(page, demo):
    pots = [pot for pot in demo.get("/api/budgets", headers=ADMIN).json()["balances"] if pot["name"] == "user-daily"]
    top = re.search("user=([^/]*)", max(pots, key=lambda pot: Decimal(pot["spent"]["usd"]))["pot"])[1]
    open_as(page, None, "admin/users")
    expect(first_cells(page, "Users").first).to_have_text(top)
    button(page, f"Manage {top}").click()
    form = limit_form(page, "user-daily")
    form.get_by_label("Dollars").fill("$1,200.50")
    form.get_by_label("Tokens").fill("90,000,000")
    button(form, "Save").click()
    expect(page.get_by_role("row", name=f"{top} Own limit")).to_contain_text("$1,200.50 and 90,000,000 tokens")
    assert own_pot(demo, top)["limit"] == {"usd": "1200.50", "tokens": 90_000_000}
    button(form, "Use the default").click()
    expect(form.get_by_label("Dollars")).to_have_value("5.00")
    assert own_pot(demo, top)["limit"] == {"usd": "5.00", "tokens": None}


def test_the_table_of_users_sorts_and_searches_and_its_view_is_in_the_url(page):
    open_as(page, None, "admin/users")
    page.get_by_role("columnheader", name="User").get_by_role("link").click()
    page.get_by_role("searchbox").press_sequentially("USER-2")
    expected = ["user-2", *(f"user-2{digit}" for digit in range(10))]
    expect(first_cells(page, "Users")).to_have_text(expected)
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.reload()
    expect(first_cells(page, "Users")).to_have_text(expected)


def test_the_admin_revokes_a_users_tokens_and_deletes_their_data(page, demo):
    headers = as_user("leaver")
    demo.ask("Hello", model="demo", user="leaver", session="talk")
    open_as(page, None, "admin/users?user=leaver")
    for action, outcome in (("Delete data", "Stored conversations: 0."), ("Revoke tokens", "are revoked.")):
        button(page.get_by_role("main"), action).click()
        button(page.get_by_role("dialog"), action).click()
        expect(page.get_by_role("group", name="Settings of leaver")).to_contain_text(outcome)
    assert demo.get(SETTINGS, headers=headers).status_code == 401


def test_the_admin_reconciles_an_uncertain_charge_and_every_spent_agrees(page, demo):
    open_as(page, None, "admin/uncertain")
    row = page.get_by_role("row", name="demo-3")
    expect(row).to_contain_text("The connection broke during the call.")
    row.get_by_role("textbox").fill("0.01")
    button(row, "Reconcile").click()
    expect(card(page, "Uncertain charges")).to_contain_text("Reconciled at $0.01.")
    expect(row).to_have_count(0)
    assert own_pot(demo, "demo-3")["spent"]["usd"] == "0.01"
    page.get_by_role("link", name="Overview").click()
    spent = demo.pot()["spent"]
    expect(figure(card(page, "Spending"), "Spent")).to_have_text(f"${spent:.4f}")
    expect(figure(card(page, "Shared budgets"), "Spent")).to_have_text(f"${spent:.2f}")


def test_the_admin_sees_todays_saving_where_the_money_went_and_why_calls_missed(page, demo):
    today = demo.get("/api/overview", headers=ADMIN).json()
    open_as(page, None, "admin")
    expect(page.get_by_role("link", name="Today")).to_have_attribute("aria-current", "true")
    expect(figure(card(page, "Spending"), "Saved by caching")).to_have_text(
        f"${Decimal(today['total']['saved_usd']):.4f}"
    )
    miss = page.get_by_role("row", name="The instructions changed")
    expect(miss).to_contain_text("Keep the system text the same")
    expect(miss.get_by_role("cell")).to_have_text(["1", f"${Decimal(today['misses'][0]['cost_usd']):.4f}"])
    page.get_by_role("link", name="Tenant").click()
    expect(page.get_by_role("table", name="Spend by tenant")).to_contain_text("tenant-3")
    expect(page.get_by_text("simulated, and so is every dollar")).to_be_visible()


def test_saving_one_limit_keeps_what_was_typed_for_another(page, demo):
    open_as(page, None, "admin/settings")
    shared, each = limit_form(page, "server-daily"), limit_form(page, "user-daily")
    each.get_by_label("Dollars").fill("7")
    shared.get_by_label("Dollars").fill("60")
    button(shared, "Save").click()
    expect(shared.get_by_role("status")).to_have_text("Saved.")
    expect(shared.get_by_label("Dollars")).to_have_value("60.00")
    expect(each.get_by_label("Dollars")).to_have_value("7")
    expect(each.get_by_role("status")).to_have_text("Not saved yet.")
    expect(page.get_by_label("Cache lifetime").get_by_role("option")).to_have_text(["Per agent", "5m", "1h"])
    page.get_by_role("radio", name="Off").click()
    expect(card(page, "Global default")).to_contain_text("Saved.")
    assert demo.get(GLOBAL, headers=ADMIN).json()["enabled"] is False
    demo.put(GLOBAL, json={"enabled": True}, headers=ADMIN)


# The user


def test_a_user_sees_what_is_left_when_it_resets_and_the_shared_limit_that_blocks(page, demo):
    open_as(page, USER)
    budget = card(page, "Your budget")
    expect(budget).to_contain_text(f"${Decimal(own_pot(demo, USER)['left']['usd']):.4f} of $5.00")
    expect(budget).to_contain_text("Resets in")
    expect(budget).not_to_contain_text("server-daily")
    set_limit(demo, "server-daily", usd=0)
    next_refresh(page)
    expect(budget).to_contain_text("The limit that everyone shares, server-daily, has $0.00 left.")
    set_limit(demo, "server-daily", usd=50)
    sessions = demo.get("/api/sessions?limit=100", headers=as_user(USER)).json()["sessions"]
    dearest = max(sessions, key=lambda session: Decimal(session["cost_usd"]))
    page.get_by_role("link", name="Highest cost").click()
    expect(page.locator("tbody tr").first).to_contain_text(
        re.compile(rf"{dearest['id']} .*\${Decimal(dearest['cost_usd']):.4f}")
    )


def test_a_user_finds_an_old_conversation_and_deletes_it_after_confirming(page, demo):
    open_as(page, USER)
    conversations = card(page, "Conversations")
    button(page, "Older").dblclick(delay=50)
    expect(conversations).to_contain_text("11\N{EN DASH}20 of 60")
    assert page.url.endswith("page=2")
    page.get_by_role("searchbox").fill("1042")
    expect(conversations).to_contain_text("1 of 1")
    for answer, status in (("Cancel", 200), ("Delete", 404)):
        button(page, "Delete talk-42").click()
        button(page.get_by_role("dialog"), answer).click()
        expect(first_cells(page, "Conversations")).to_have_count(int(status == 200))
        assert demo.get("/api/sessions/talk-42", headers=as_user(USER)).status_code == status
    expect(conversations.get_by_role("heading")).to_be_focused()


def test_a_conversation_with_any_name_can_be_opened(page, demo):
    names = ["team/a", "..", "x/prompt-caching", "50% & more?#"]

    async def store_them():
        store = open_store(f"sqlite:///{demo.output.parent}/demo.db")
        agent = Agent(model=Anthropic(MODEL_ID, Simulator().anthropic()), store=store)
        for name in names:
            await agent.run(f"About {name}", session=name, user="odd")
        await store.close()

    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, store_them()).result()
    assert demo.get("/api/sessions/team%2Fa", headers=as_user("odd")).json()["id"] == "team/a"
    open_as(page, "odd")
    for name in names:
        page.get_by_role("link", name=f"About {name}").click()
        expect(page.get_by_role("list", name="Messages")).to_contain_text(f"About {name}")
        page.go_back()


def test_a_user_answers_a_waiting_approval(page, demo):
    open_as(page, "demo")
    card(page, "Waiting for your approval").get_by_role("link").click()
    expect(card(page, "Approval")).to_contain_text("The loop's docstrings could say more")
    button(page, "Approve").dblclick()
    expect(card(page, "Approval").get_by_role("status")).to_have_text("Approved file_report.")
    expect(page.get_by_role("list", name="Messages")).to_contain_text("Done.")


def test_a_user_sees_what_a_conversation_inherits_and_overrides_it(page, demo):
    demo.put(SETTINGS, json={"enabled": False}, headers=as_user("demo"))
    open_as(page, "demo", "user/conversation?id=the-loop")
    expect(card(page, "Caching")).to_contain_text("Caching is off, from your preference.")
    page.get_by_role("radio", name="On").click()
    expect(card(page, "Caching")).to_contain_text(
        "on, from this conversation. Inherit means off, from your preference."
    )
    own = demo.get("/api/sessions/the-loop/prompt-caching", headers=as_user("demo")).json()
    assert (own["session_override"], own["user_override"]) == (True, False)
    steps = demo.get("/api/sessions/the-loop", headers=as_user("demo")).json()["steps"]
    reads = [f"{step['usage']['cache_read_tokens']:,} read" for step in steps]
    expect(page.locator("main svg title")).to_contain_text(reads)


def test_of_two_quick_choices_the_last_is_saved(page, demo):
    delayed = []
    page.route(
        f"**{SETTINGS}",
        lambda route: delayed.append(route) if route.request.method == "PUT" and not delayed else route.continue_(),
    )
    open_as(page, "quick")
    page.get_by_role("radio", name="Inherit").focus()
    with page.expect_request(lambda request: request.method == "PUT"):
        page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("radio", name="Off")).to_be_checked()
    delayed[0].continue_()
    expect(card(page, "Your preference")).to_contain_text("Saved.")
    expect(page.get_by_role("radio", name="Off", checked=True)).to_be_focused()
    assert demo.get(SETTINGS, headers=as_user("quick")).json()["prompt_caching_enabled"] is False


def test_figures_refresh_together_when_a_turn_is_sent(page, demo):
    open_as(page, "busy")
    expect(card(page, "Conversations")).to_contain_text("None yet.")
    cost = Decimal(demo.ask("Hello", model="demo", user="busy", session="talk").json()["symloop"]["cost_usd"])
    next_refresh(page)
    expect(page.get_by_role("row", name="Hello")).to_contain_text(f"${cost:.4f}")
    assert figure(card(page, "Your budget"), "Spent").inner_text() == f"${cost:.4f}"


# When things go wrong


def test_a_stopped_server_gives_one_message_and_one_retry_and_nothing_looks_saved(page):
    open_as(page, "unlucky")
    expect(page.get_by_role("radio", name="Inherit")).to_be_checked()
    page.route("**/api/**", lambda route: route.abort())
    page.get_by_role("radio", name="Off").click()
    expect(page.get_by_role("alert")).to_contain_text(["The server cannot be reached."])
    expect(button(page, "Retry")).to_have_count(1)
    expect(page.get_by_role("radio", name="Inherit")).to_be_checked()
    page.unroute_all()
    button(page, "Retry").click()
    expect(card(page, "Your preference")).to_contain_text("Not saved. The server did not make the change.")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_paused_server_times_out_and_a_change_whose_answer_was_lost_shows_as_saved(page, demo):
    open_as(page, "patient")
    expect(page.get_by_role("radio", name="Inherit")).to_be_checked()
    os.kill(demo.process.pid, signal.SIGSTOP)
    try:
        with page.expect_request(lambda request: request.method == "PUT") as sent:
            page.get_by_role("radio", name="Off").click()
        page.clock.fast_forward(10_000)
        expect(page.get_by_role("alert")).to_contain_text("did not answer within 10 seconds")
        expect(card(page, "Your preference")).to_contain_text("Not confirmed yet.")
    finally:
        os.kill(demo.process.pid, signal.SIGCONT)
    # The server may or may not still read a request that its client has given up. Here it does.
    demo.put(SETTINGS, content=sent.value.post_data, headers=as_user("patient"))
    page.evaluate("dispatchEvent(new HashChangeEvent('hashchange'))")
    expect(card(page, "Your preference").get_by_role("status").first).to_have_text("Saved.")
    expect(page.get_by_role("radio", name="Off")).to_be_checked()


def test_a_first_load_that_fails_shows_retry_and_nothing_editable(page):
    page.route("**/api/**", lambda route: route.fulfill(status=502, body="<html>"))
    open_as(page, None, "admin/settings")
    expect(page.get_by_role("alert")).to_have_text("The server answered with status 502.")
    expect(page.locator("main input, main select")).to_have_count(0)
    page.unroute_all()
    button(page, "Retry").click()
    expect(page.get_by_role("radio", checked=True)).to_have_count(1)


def test_a_refused_credential_says_why(page):
    sign_in(page, issue_token("ann", days=-1))
    expect(page.get_by_role("alert")).to_contain_text("The token has expired")
    expect(page.get_by_label("Token")).to_be_focused()
    sign_in(page, f" {token_of('ann')} ")
    expect(page.get_by_text("Signed in as ann")).to_be_visible()
    page.get_by_role("link", name="Admin").click()
    sign_in(page, "wrong", label="Admin key")
    expect(page.get_by_role("alert")).to_contain_text("not this server's admin key")


def test_at_320_pixels_an_error_is_beside_its_field_and_the_focus_stays(page):
    page.set_viewport_size({"width": 320, "height": 568})
    open_as(page, None, "admin/settings")
    form = limit_form(page, "user-daily")
    field = form.get_by_label("Dollars")
    for typed, error in (("1,5", "is not an amount"), ("", "Give a limit"), ("9" * 30, "Not saved.")):
        field.fill(typed)
        field.press("Enter")
        expect(form.locator(".refused")).to_contain_text(error)
        expect(form.get_by_role("status")).to_be_in_viewport()
        expect(field).to_be_focused()
        expect(field).to_have_value(typed)


@pytest.mark.parametrize("view", ["admin?by=user", "admin/users?q=<img", "user", "user/conversation?id=talk"])
def test_text_stays_text_and_fits_320_pixels(page, demo, view):
    demo.ask(MARKUP + "x" * 200, model="demo", user=MARKUP, session="talk")
    page.set_viewport_size({"width": 320, "height": 568})
    open_as(page, None if view.startswith("admin") else MARKUP, view)
    expect(page.locator("section").first).to_be_visible()
    assert "by=user" in view or MARKUP[:20] in page.get_by_role("main").inner_text()
    expect(page.locator("main img, main b")).to_have_count(0)
    overflowing = "all => all.filter(each => each.clientWidth && each.scrollWidth > each.clientWidth + 1).length"
    assert page.locator("html, section, td, tbody th, dd").evaluate_all(overflowing) == 0
