import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from playwright.sync_api import sync_playwright

from symloop.simulator import Simulator
from tests.server.kit import ADMIN, AGENTS, SECRETS, in_process, serving, simulator_for_today
from tests.server.sample_data import fill


@pytest.fixture(autouse=True)
def secrets(isolated_environment, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sim():
    return simulator_for_today()


@pytest.fixture
async def site(sim, secrets):
    async with in_process(sim) as site:
        yield site


@pytest.fixture(scope="session")
def served_simulator():
    simulator = Simulator()
    with simulator.serve() as url:
        yield simulator, simulator.environ(url)


@pytest.fixture
def provider(served_simulator):
    """The simulator behind the server processes, with no script and no requests yet."""
    simulator, _ = served_simulator
    simulator.script = None
    simulator.requests.clear()
    return simulator


@pytest.fixture(scope="session")
def environment(served_simulator):
    return served_simulator[1] | SECRETS


@pytest.fixture(scope="session")
def server(environment, tmp_path_factory):
    """One process on SQLite, which tests share."""
    with serving(tmp_path_factory.mktemp("server"), *AGENTS, **environment) as server:
        yield server


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """`symloop serve --demo`, with 30 more users, one of whom has 60 conversations."""
    folder = tmp_path_factory.mktemp("demo")
    store = f"sqlite:///{folder}/demo.db"
    with ThreadPoolExecutor() as pool, patch.dict(os.environ, SYMLOOP_KEY_DIR=str(folder)):
        pool.submit(asyncio.run, fill(store, users=30, sessions=60)).result()
    with serving(folder, "--demo", "--store", store, **SECRETS) as server:
        server.put("/api/budgets/server-daily", json={"usd": 50}, headers=ADMIN)
        yield server


@pytest.fixture(scope="module")
def tab():
    if not (program := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not installed (on Debian: apt-get install chromium)")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program).new_page()
        tab.clock.install()
        yield tab


@pytest.fixture
def page(demo, tab):
    """Signed out. It must raise no error, and ask nothing of any other address."""
    tab.set_viewport_size({"width": 1200, "height": 800})
    tab.goto(demo.url)
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate("sessionStorage.clear()")
    assert tab.page_errors() == []
    assert [request.url for request in tab.requests() if not request.url.startswith(demo.url)] == []
