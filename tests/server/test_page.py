"""The page in headless Chromium, on `symloop serve --demo`."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.kit import ADMIN, GLOBAL, SECRETS, SETTINGS, as_user, serving, token_of

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
EDITABLE = "main input, main select"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("demo"), "--demo", **SECRETS) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    if not (program := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not installed (on Debian: apt-get install chromium)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_page()


@pytest.fixture
def page(tab, demo):
    """Signed out. It must raise no error, and ask nothing of any other address."""
    tab.goto(demo.url)
    yield tab
    assert tab.page_errors() == []
    assert [request.url for request in tab.requests() if not request.url.startswith(demo.url)] == []
    tab.unroute_all()
    tab.evaluate("sessionStorage.clear()")


def sign_in(page, view, credential):
    page.get_by_role("link", name=view).click()
    page.get_by_label("Admin key" if view == "Admin" else "Token").fill(credential)
    page.get_by_role("button", name="Sign in").click()


def card(page, name):
    return page.get_by_role("region", name=name)


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_demo_needs_no_provider_key_and_leaves_nothing(demo):
    assert "simulated answer" in demo.ask("Hello", model="demo").json()["content"][0]["text"]
    assert demo.url.startswith("http://127.0.0.1:")
    assert list(demo.output.parent.iterdir()) == [demo.output]
    assert not any(secret in demo.output.read_text() for secret in SECRETS.values())


def test_the_admin_sets_the_default_and_a_limit(page, demo):
    sign_in(page, "Admin", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    sign_in(page, "Admin", ADMIN["x-admin-key"])
    default, budgets = card(page, "Global default"), card(page, "Budgets")
    expect(default.get_by_role("radio", name="On")).to_be_checked()
    for label, enabled in (("Off", False), ("On", True)):
        default.get_by_role("radio", name=label).click()
        expect(default.get_by_role("status")).to_have_text("Saved.")
        assert demo.get(GLOBAL, headers=ADMIN).json()["enabled"] is enabled
    expect(card(page, "Savings and misses").get_by_role("img", name="Dollars each hour")).to_be_visible()
    expect(budgets.get_by_role("columnheader")).to_have_text(["Budget", "Limit", "Spent", "Held", "Uncertain"])
    limit = budgets.get_by_role("textbox", name="server-daily")
    for typed, status in (("60", "Saved."), ("lots", "Not saved.")):
        limit.fill(typed)
        limit.press("Enter")
        expect(budgets.get_by_role("status")).to_contain_text(status)
        expect(limit).to_have_value("60.00")
    spent = f"${demo.pot()['spent']:.4f}".rstrip("0")
    expect(budgets.get_by_role("row", name="server-daily")).to_contain_text(f"$60.00{spent}")
    assert_fits_a_phone(page)


def test_a_user_sees_what_each_conversation_inherits_and_overrides_it(page, demo):
    sign_in(page, "My caching", token_of("demo"))
    conversation = page.get_by_role("listitem", name="the-loop")
    expect(conversation.get_by_role("radio", name="Inherit")).to_be_checked()
    expect(conversation).to_contain_text("Caching is on, from the global default.")
    card(page, "Your preference").get_by_role("radio", name="Off").click()
    expect(conversation).to_contain_text("Caching is off, from your preference.")
    conversation.get_by_role("radio", name="On").click()
    expect(conversation).to_contain_text("on, from this conversation. Inherit means off, from your preference.")
    own = demo.get("/api/sessions/the-loop/prompt-caching", headers=as_user("demo")).json()
    assert (own["session_override"], own["user_override"]) == (True, False)
    conversation.get_by_text("Steps and messages").click()
    steps = demo.get("/api/sessions/the-loop", headers=as_user("demo")).json()["steps"]
    reads = [f"{step['usage']['cache_read_tokens']:,} read" for step in steps]
    expect(conversation.locator("svg title")).to_contain_text(reads)
    assert_fits_a_phone(page)


def test_text_stays_text(page, demo):
    demo.ask(MARKUP + "x" * 200, model="demo", user=MARKUP, session="talk")
    sign_in(page, "My caching", token_of(MARKUP))
    page.get_by_text("Steps and messages").click()
    expect(page.get_by_role("list", name="Messages")).to_contain_text(MARKUP)
    assert_fits_a_phone(page)
    expect(page.locator("main img, main b")).to_have_count(0)
    sign_in(page, "Admin", ADMIN["x-admin-key"])
    expect(card(page, "Budgets")).to_contain_text("<b>bold<")
    expect(page.locator("main img, main b")).to_have_count(0)


@pytest.mark.parametrize("view", ["Admin", "My caching"])
def test_a_failed_load_shows_retry_and_nothing_editable(page, view):
    is_admin = view == "Admin"
    page.route("**/api/**", lambda route: route.fulfill(status=502, body="<html>") if is_admin else route.abort())
    sign_in(page, view, ADMIN["x-admin-key"] if is_admin else token_of("demo"))
    retry = page.get_by_role("button", name="Retry")
    expect(retry).to_have_count(3)
    expect(page.locator(EDITABLE)).to_have_count(0)
    page.unroute_all()
    retry.first.click()
    expect(page.get_by_role("radio", checked=True)).to_have_count(1)


def test_a_failed_save_shows_the_servers_value_again(page):
    page.route(f"**{SETTINGS}", lambda route: route.abort() if route.request.method == "PUT" else route.continue_())
    sign_in(page, "My caching", token_of("bob"))
    page.get_by_role("radio", name="Off").click()
    expect(card(page, "Your preference").get_by_role("status")).to_contain_text("Not saved.")
    expect(page.get_by_role("radio", name="Inherit")).to_be_checked()
