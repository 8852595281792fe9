"""A store with made-up charges and sessions, for the page's tests and its benchmark."""

from __future__ import annotations

import asyncio
import random
import time
from unittest.mock import patch

from symloop.budget import HoldRequest, Scope, Settlement
from symloop.messages import Message
from symloop.money import NOTHING, Amount
from symloop.server.service import BUDGETS
from symloop.session import encode
from symloop.store import Append, SessionKey, SessionSummary, Store, open_store

DAYS = 30
ACTIVE_SHARE = 0.05
"""Of the users, on each day before today. Today every user makes a call."""
MODELS = ("anthropic:claude-sonnet-5-6", "anthropic:claude-haiku-5-5", "openai:gpt-6.2-sol")
TOPICS = ("Where is order {}?", "Refund order {}, please.", "Summarise ticket {} for me.", "Why was invoice {} late?")
CENT = 10**10
USER = "user-0"


async def charge(store: Store, user: int, rng: random.Random) -> None:
    """One call's hold and settlement. One in two hundred is uncertain."""
    name, tags = f"user-{user}", {"tenant": f"tenant-{user % 7}"}
    scope, pico = (
        Scope(run="run", session="session", user=name, durable=True),
        int(min(300, rng.lognormvariate(1, 1.1)) * CENT),
    )
    request = HoldRequest(
        id=rng.randbytes(12).hex(),
        pots=tuple(budget.pot(scope, time.time()) for budget in BUDGETS),
        model=rng.choices(MODELS, (6, 1, 3))[0],
        purpose="step",
        fixed=Amount(pico, pico // 10**6),
        per_output_token=NOTHING,
        max_output_tokens=1,
        min_output_tokens=1,
        keep_free=NOTHING,
        request_hash=lambda _: "0" * 64,
        agent="desk",
        user=name,
        tags=tags,
    )
    hold = await store.reserve(request)
    settled = Settlement("settled", hold.amount, saved_pico=int(pico * rng.uniform(0.5, 3)))
    await store.settle(
        hold, Settlement("uncertain", hold.amount, reason="timeout") if rng.random() < 0.005 else settled
    )


async def add_session(store: Store, number: int, rng: random.Random) -> None:
    lease = await store.open_session(SessionKey(USER, f"talk-{number}"), agent="desk", create=True, wait_s=1)
    title = rng.choice(TOPICS).format(1000 + number)
    summary = SessionSummary(title=title, cost_pico=rng.randrange(40 * CENT), is_waiting=False)
    await store.close_session(lease, Append(lease, 0, [encode(Message.user(title))], summary=summary))


async def fill(url: str, *, users: int, sessions: int, active_share: float = ACTIVE_SHARE) -> None:
    """A month of charges by many users, and many sessions of one."""
    store, rng, real_time = open_store(url), random.Random(1), time.time
    for budget in BUDGETS:
        await store.declare(budget)
    await store.set_limit("server-daily", usd=users // 10)
    for ago in reversed(range(DAYS)):
        active = rng.sample(range(users), int(users * active_share * rng.uniform(0.5, 1))) if ago else range(users)
        with patch("time.time", lambda ago=ago: real_time() - ago * 86400):
            await asyncio.gather(*(charge(store, user, rng) for user in active))
    await asyncio.gather(*(add_session(store, number, rng) for number in range(sessions)))
    await store.close()
