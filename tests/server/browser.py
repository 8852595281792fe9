"""Driving the page in headless Chromium."""

from playwright.sync_api import expect

from tests.server.kit import ADMIN, token_of

expect.set_options(timeout=30_000)


def sign_in(page, credential, label="Token"):
    page.get_by_label(label).fill(credential)
    page.get_by_role("button", name="Sign in").click()


def open_as(page, user, view="user"):
    """Go to a view, signed in as a user or, with None, as the admin."""
    role, credential = ("user", token_of(user)) if user else ("admin", ADMIN["x-admin-key"])
    page.evaluate("([role, credential]) => sessionStorage.setItem(role, credential)", [role, credential])
    page.goto(f"{page.url.partition('#')[0]}#{view}")


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")


def first_cells(page, table):
    return page.get_by_role("table", name=table).locator("tbody th")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def next_refresh(page):
    page.clock.fast_forward(5000)
