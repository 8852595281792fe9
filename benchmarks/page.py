"""How long the page and its API take with 1,000 users in the store, and with ten times as many.

python -m benchmarks.page

The store is SQLite. Its charges are made up, and written straight to the ledger. It needs Linux and Chromium.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median

import httpx2
from playwright.sync_api import sync_playwright

from benchmarks.server import ADMIN, cpu_s, started
from symloop.server.credentials import issue_token
from tests.server.sample_data import USER, fill

SAMPLES = 7
API = (
    "/api/overview?days=30",
    "/api/overview?days=30&by=user",
    "/api/users?days=30&limit=20",
    "/api/users?sort=left&limit=20",
    "/api/users?q=user-77&limit=20",
    "/api/uncertain?limit=10",
    "/api/user/budgets",
    "/api/sessions?limit=10",
    "/api/sessions?limit=10&q=refund&sort=cost",
)
SCREENS = ("admin?days=30", "admin/users", "admin/uncertain", "user")


def time_api(url: str, pid: int) -> None:
    with httpx2.Client(base_url=url, headers=ADMIN | {"x-api-key": issue_token(USER)}, trust_env=False) as http:
        for path in API:
            http.get(path, timeout=60).raise_for_status()
            before = cpu_s(pid)
            wall_ms = median(http.get(path).elapsed.total_seconds() * 1000 for _ in range(SAMPLES))
            cpu_ms = (cpu_s(pid) - before) / SAMPLES * 1000
            print(f"{path:<48}{wall_ms:>10.0f}{cpu_ms:>16.0f}")


def time_screens(url: str) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.evaluate(
            "keys => Object.assign(sessionStorage, keys)", {"admin": ADMIN["x-admin-key"], "user": issue_token(USER)}
        )
        for screen in SCREENS:
            times = []
            for _ in range(3):
                page.goto("about:blank")
                page.goto(f"{url}/#{screen}", wait_until="commit")
                page.locator("tbody tr").first.wait_for()
                times.append(page.evaluate("performance.now()"))
            print(f"{'the whole page, at #' + screen:<48}{median(times):>10.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SYMLOOP_KEY_DIR=folder, SYMLOOP_ADMIN_KEY=ADMIN["x-admin-key"])
        for users, sessions in ((1000, 1000), (10_000, 10_000)):
            store = f"sqlite:///{Path(folder, f'{users}.db')}"
            asyncio.run(fill(store, users=users, sessions=sessions))
            print(f"\n{f'{users:,} users, one with {sessions:,} sessions':<48}{'wall ms':>10}{'server CPU ms':>16}")
            with started("serve", "benchmarks.server:agent", "--store", store) as (url, process):
                time_api(url, process.pid)
                time_screens(url)


if __name__ == "__main__":
    main()
