"""Servers for tests: in this process, or as `symloop serve` in one of its own."""

import os
import re
import time
from contextlib import asynccontextmanager, contextmanager
from decimal import Decimal
from unittest.mock import patch

import httpx2

from symloop.clock import VirtualClock
from symloop.providers import Anthropic
from symloop.server import create_app
from symloop.server.credentials import issue_token
from symloop.simulator import Simulator
from symloop.store import MemoryStore
from tests.children import CHILDREN
from tests.kit import MODEL_ID
from tests.server.served import Plain, Shop, run_command

SECRETS = {"SYMLOOP_ADMIN_KEY": "the admin's key", "SYMLOOP_TOKEN_SECRET": "s" * 32}
ADMIN = {"x-admin-key": SECRETS["SYMLOOP_ADMIN_KEY"]}
AGENTS = ("tests.server.served:Plain", "tests.server.served:Shop")
GLOBAL, SETTINGS = "/api/settings/prompt-caching", "/api/user/settings"
ORDER_TOOL = {"name": "order", "input_schema": {"type": "object", "properties": {"id": {"type": "integer"}}}}


def token_of(user, tenant=None):
    with patch.dict(os.environ, SECRETS):
        return issue_token(user, tenant=tenant)


def as_user(user="ann", tenant=None, session=None):
    return {"x-api-key": token_of(user, tenant)} | ({"x-session-id": session} if session else {})


def asking(*contents, model="plain", **fields):
    """A body for either protocol. The contents are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return {"model": model, "max_tokens": 1000, "messages": messages, **fields}


def result_for(call, text="It has shipped. " * 50):
    return [{"type": "tool_result", "tool_use_id": call["id"], "content": text}]


def server_pot(budgets):
    (pot,) = [each for each in budgets.json()["balances"] if "server-daily" in each["pot"]]
    return {column: Decimal(pot[column]["usd"]) for column in ("spent", "held", "uncertain")}


def simulator_for_today():
    """Its clock is virtual, and starts on the day whose budgets the store lists."""
    return Simulator(clock=VirtualClock(time.time() // 86400 * 86400))


def on(sim, cls, **settings):
    return cls(**{"model": Anthropic(MODEL_ID, sim.anthropic()), "clock": sim.clock} | settings)


class Site(httpx2.AsyncClient):
    """A client of an application in this process."""

    def __init__(self, app):
        super().__init__(transport=httpx2.ASGITransport(app), base_url="http://server.invalid")
        self.app = app

    async def ask(self, *contents, user="ann", tenant=None, session=None, path="/v1/messages", **fields):
        return await self.post(path, json=asking(*contents, **fields), headers=as_user(user, tenant, session))

    async def pot(self):
        return server_pot(await self.get("/api/budgets", headers=ADMIN))


@asynccontextmanager
async def in_process(sim, *agents, store=None, credentials=None, **options):
    app = create_app(agents or [on(sim, Plain), on(sim, Shop)], store or MemoryStore(), credentials, **options)
    async with app.router.lifespan_context(app), Site(app) as site:
        yield site


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Process(httpx2.Client):
    """A client of `symloop serve`, which it starts."""

    def __init__(self, folder, arguments, environment):
        self.output = folder / f"output-{os.urandom(4).hex()}"
        self.output.touch()
        environment = {"XDG_CONFIG_HOME": str(folder), "XDG_DATA_HOME": str(folder), **environment}
        command = ["serve", *arguments, "--port", "0"]
        self.process = CHILDREN.Process(target=run_command, args=(command, environment, self.output), daemon=True)
        self.process.start()
        wait_until(lambda: "Tokens:" in self.output.read_text() or not self.process.is_alive())
        assert self.process.is_alive(), self.output.read_text()
        self.url = re.search(r"http://\S+", self.output.read_text())[0]
        super().__init__(base_url=self.url, timeout=60, verify=False, trust_env=False)

    def ask(self, *contents, user="ann", session=None, **fields):
        return self.post("/v1/messages", json=asking(*contents, **fields), headers=as_user(user, session=session))

    def pot(self):
        return server_pot(self.get("/api/budgets", headers=ADMIN))


@contextmanager
def serving(folder, *arguments, **environment):
    with Process(folder, arguments, environment) as server:
        try:
            yield server
        finally:
            server.process.kill()
            server.process.join()
