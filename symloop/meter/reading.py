"""From a request's body to what the meter knows of it: its model, its prompt, and the conversation that it is in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import httpx2

from symloop.cache import Policy
from symloop.errors import ConfigError
from symloop.meter.apis import MESSAGES
from symloop.meter.billing import CallScope
from symloop.meter.body import Body
from symloop.meter.conversations import Conversation
from symloop.meter.engine import Engine, unreadable_body
from symloop.meter.held import Held, history_id, references_in_options
from symloop.meter.items import Item, ItemBlock
from symloop.meter.prompt import Prompt
from symloop.meter.refusals import Refusal, send_whole_history, unbounded
from symloop.meter.targets import Target
from symloop.metering import Payer
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS


class Reading(NamedTuple):
    """A request that may go ahead, if its hold fits. Its conversation is busy until the caller says otherwise."""

    target: Target
    sent: list[Item]
    """The items in the body. The prompt has more where the provider holds the history."""
    prompt: Prompt
    conversation: Conversation
    held: Mapping[str, Held]
    hosted_tools: tuple[str, ...]
    is_ping: bool
    """Whether the client only means to keep its cache entry alive."""


async def read_request(
    engine: Engine, http: httpx2.Request, body: Body, *, payer: Payer, scope: CallScope, policy: Policy
) -> Reading:
    """Read a request. Raises `Refusal` or `ConfigError` if it may not be sent."""
    user, has_budget, history = payer.labels.user, bool(payer.budgets), history_id(body)
    target, fields, listed = _parse(engine, http, body, has_budget=has_budget)
    await engine.load_corrections(payer.store, target)
    sent = [*fields, *listed]
    ids = _ids_in(body, sent)
    held = await engine.held_ids.find(user, ids) if ids else {}
    if body.api is MESSAGES and "thread" in body.options:
        # A thread can be neither marked nor kept alive, and the tool runner does as well without one.
        falls_back = "ToolRunner" in http.headers.get("x-stainless-helper", "")
        if (history not in held and has_budget) if history else (falls_back and policy.enabled):
            raise send_whole_history()
    if scope.shares_account:
        _refuse_foreign(ids - held.keys())
    hosted_tools = _hosted_tools(body, sent, held.get(history or ""))
    if hosted_tools and has_budget and engine.allowance is None:
        how = (
            "`symloop serve --allowance USD`" if scope.shares_account else 'Meter(allowance=Allowance(usd="0.25", ...))'
        )
        what = f"{', '.join(hosted_tools)}, which the provider runs itself"
        raise unbounded(what, f"State the most that such tools may add to one call, with {how}.")

    owner = target.account, user
    if history:
        conversation = engine.conversations.claim_by_reply(owner, history)
        prompt, is_ping = _with_held_history(body, fields, listed, conversation, held.get(history)), False
    else:
        prompt = Prompt(owner, fields, listed)
        conversation, is_ping = _recognise(engine, body, prompt)
    earlier = conversation.last.prompt if conversation.last else None
    prompt.make_outline(target.model, target.wire.settings, earlier)
    return Reading(target, sent, prompt, conversation, held, hosted_tools, is_ping)


async def check_ids(engine: Engine, http: httpx2.Request, body: Body, scope: CallScope) -> None:
    """Raise `Refusal` if a request names anything at the provider that is not the user's own."""
    _, fields, listed = _parse(engine, http, body, has_budget=False)
    ids = _ids_in(body, [*fields, *listed])
    _refuse_foreign(ids - (await engine.held_ids.find(scope.user, ids)).keys())


def _parse(
    engine: Engine, http: httpx2.Request, body: Body, *, has_budget: bool
) -> tuple[Target, list[Item], list[Item]]:
    """The request's target, the items of its head fields, and those of its list of messages."""
    try:
        target = engine.targets.of(http, body, has_budget=has_budget)
        read = partial(engine.items.read, api=body.api, model=target.model)
        fields = [item for name, raw in body.head.items() for item in read([raw], field=name)]
        return target, fields, read(body.messages, field=body.api.list_field)
    except ConfigError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise unreadable_body(f"a message, a tool or an option has the wrong shape ({type(error).__name__})") from None


def _ids_in(body: Body, sent: list[Item]) -> set[str]:
    return {each.id for each in (*references_in_options(body), *[ref for item in sent for ref in item.references])}


def _refuse_foreign(ids: set[str]) -> None:
    if ids:
        message = f"{min(ids)[:100]!r} is not an id that a reply to you has given. Send the content itself."
        raise Refusal(404, "unknown_id", message)


def _hosted_tools(body: Body, sent: list[Item], history: Held | None) -> tuple[str, ...]:
    names = [name for item in sent for name in item.hosted_tools]
    names += [name for name in body.api.hosted_tool_fields if body.options.get(name, False) not in (False, [])]
    return tuple(dict.fromkeys([*names, *(history.hosted_tools if history else ())]))


def _recognise(engine: Engine, body: Body, prompt: Prompt) -> tuple[Conversation, bool]:
    """The request's conversation, and whether the request is a ping: the last one again, for no output."""
    most_for_a_ping = 1 if body.api is MESSAGES else LEAST_OUTPUT_TOKENS
    asks_for_little = body.output_limit is not None and body.output_limit <= most_for_a_ping
    may_be_ping = asks_for_little or bool(body.option("prompt_cache_options").get("prewarm"))
    conversation = engine.conversations.claim(prompt, is_ping=may_be_ping)
    last = conversation.last
    is_ping = bool(
        may_be_ping
        and last
        and prompt.extends(last.prompt)
        and len(prompt.items) <= len(last.prompt.items) + 2  # It may add the reply, and a placeholder after that.
    )
    conversation.is_pinged_by_client |= is_ping
    return conversation, is_ping


def _with_held_history(
    body: Body, fields: list[Item], listed: list[Item], conversation: Conversation, history: Held | None
) -> Prompt:
    """The prompt as the model sees it, as far as we know: the last request, its reply, and the new items."""
    earlier: list[Item] = []
    tokens = (history and history.tokens) or 0
    if last := conversation.last:
        earlier = last.prompt.items[last.prompt.field_count :]
        tokens = last.usage.output_tokens if last.usage else 0
        if body.api is MESSAGES:  # A thread keeps its tools and instructions too.
            fields = last.prompt.items[: last.prompt.field_count]
    digest = sha256(str(history_id(body)).encode()).digest()[:16]
    block = ItemBlock(kind="text", digest=digest, guess_tokens=tokens)
    return Prompt(conversation.owner, fields, [*earlier, Item(digest, (block,), tokens, is_from_model=True), *listed])
