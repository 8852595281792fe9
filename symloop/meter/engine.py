"""What a meter does with one HTTP request: let it pass, refuse it, or make it a paid call."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import httpx2

from symloop.budget.bound import Allowance
from symloop.logs import log
from symloop.meter.apis import api_at, is_free
from symloop.meter.billing import Billing
from symloop.meter.body import Body
from symloop.meter.caching import Caching
from symloop.meter.conversations import Conversations
from symloop.meter.held import HeldIds
from symloop.meter.item_reader import ItemReader
from symloop.meter.refusals import Refusal, unbounded
from symloop.meter.targets import Target, Targets
from symloop.metering import load_corrections
from symloop.providers import Account
from symloop.store import Store

RELOAD_CORRECTIONS_EVERY_S = 60.0

Documents = dict[tuple[str, ...], Any]


class Engine:
    """The parts that all of a meter's calls share. An `Exchange` uses them for one call."""

    def __init__(self, *, billing: Billing, caching: Caching, allowance: Allowance | None) -> None:
        self.billing, self.caching, self.allowance = billing, caching, allowance
        self.targets = Targets()
        self.items = ItemReader()
        self.conversations = Conversations()
        self.held_ids = HeldIds(billing.store)
        self.unsaved_traces: Documents | None = None
        """Where traces wait, if the engine's owner has undertaken to save them."""
        self._corrections_loaded_at: WeakKeyDictionary[Account, dict[str, float]] = WeakKeyDictionary()

    async def save(self, *, held_ids: Documents, trace: Documents) -> None:
        """Store what a call has left. The client's next request may name its ids to another process."""
        if self.unsaved_traces is not None and not held_ids:
            self.unsaved_traces |= trace
        elif self.billing.store and (held_ids or trace):
            await self.billing.store.put_documents(held_ids | trace)

    async def load_corrections(self, store: Store, target: Target) -> None:
        """Now and then, take over what other processes have learned of this model's holds."""
        now = self.billing.clock.now()
        if store.durable and target.model.prices:
            loaded_at = self._corrections_loaded_at.setdefault(target.account, {})
            if now - loaded_at.get(target.model.name, 0) >= RELOAD_CORRECTIONS_EVERY_S:
                await load_corrections(store, [(target.account, target.model)], now)
                loaded_at[target.model.name] = now


def read_call(request: httpx2.Request, *, has_budget: bool) -> Body | None:
    """The body of a model call, or None for a request that passes unmetered. Raises `Refusal` if it may not."""
    path = request.url.path
    if request.method == "POST" and (api := api_at(path)):
        try:
            return Body(api, request.content)
        except (ValueError, RecursionError) as error:
            if has_budget:
                raise unreadable_body(error) from None
    elif is_free(request):
        return None
    elif has_budget:
        what = "a WebSocket" if "upgrade" in request.headers else f"{request.method} {path[:200]}"
        raise unbounded(
            what, "It meters Messages, Responses and Chat Completions over HTTP. Use another client for this."
        )
    log("warning", "request_not_metered", path=path[:200])
    return None


def unreadable_body(error: Any) -> Refusal:
    """The refusal of a body that no provider would take either."""
    return Refusal(400, "unreadable_request", f"symloop cannot read the request's JSON: {error}.")
