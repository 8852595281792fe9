"""`symloop budget`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import typer

from symloop.budget import Balance, Limit
from symloop.budget.correction import correction_key
from symloop.cli.common import (
    JsonOption,
    LimitOption,
    StoreOption,
    blocking,
    existing_store,
    lasting_store,
    place_of,
)
from symloop.cli.terminal import amount_json, count, dollars, note, print_json, print_table, say
from symloop.errors import ConfigError
from symloop.money import to_usd
from symloop.store import Store

app = typer.Typer(name="budget", help="Set, raise and show budgets.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help='As in Budget(name="...").')]
OneUserOption = Annotated[str | None, typer.Option("--user", metavar="ID", help="Only for this user.")]


@app.command("set")
@blocking
async def set_limit(
    name: NameArgument,
    usd: Annotated[str | None, typer.Option("--usd", metavar="USD", help="The limit in dollars, or none.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The limit in tokens, or none.")] = None,
    per: Annotated[
        str | None, typer.Option(metavar="WHAT", help="A pot for each run, session, user or value of a tag, or none.")
    ] = None,
    period: Annotated[Literal["day", "month", "none"] | None, typer.Option(help="A new pot each, in UTC.")] = None,
    user: OneUserOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create or change a named budget. What you leave out stays."""
    given = {
        "usd": usd,
        "tokens": int(tokens) if tokens and tokens.isdecimal() else tokens,
        "per": per,
        "period": period,
    }
    changes: dict[str, Any] = {
        field: None if value == "none" else value for field, value in given.items() if value is not None
    }
    opened = lasting_store(store)
    _print_limit(await opened.set_limit(name, user=user, **changes), opened, as_json)


@app.command("top-up")
@blocking
async def top_up(
    name: NameArgument,
    usd: Annotated[str | None, typer.Option("--usd", metavar="USD", help="Dollars to add.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="Tokens to add.")] = None,
    user: OneUserOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Raise a named budget's limit, in later periods too."""
    opened = await existing_store(store)
    _print_limit(await opened.top_up(name, user=user, usd=usd, tokens=tokens), opened, as_json)


@app.command()
@blocking
async def unset(
    name: NameArgument,
    user: Annotated[str, typer.Option("--user", metavar="ID", help="The user whose own limit is removed.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove one user's own limit, so that the one for everyone applies again."""
    opened = await existing_store(store)
    if not await opened.remove_limit(name, user=user):
        raise ConfigError(f"User {user!r} has no limit of their own in budget {name!r}. See `symloop budget show`.")
    _print_limit((await opened.limits(name))[0], opened, as_json)


@app.command()
@blocking
async def show(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Only this budget.")] = None,
    user: OneUserOption = None,
    past: Annotated[bool, typer.Option("--past", help="Also the days and months that are over.")] = False,
    limit: LimitOption = 100,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show limits, and what is spent, held and uncertain."""
    opened = await existing_store(store)
    limits = [each for each in await opened.limits(name) if user is None or each.user in (None, user)]
    if name is not None and not limits:
        raise ConfigError(f"There is no budget named {name!r} in {place_of(opened)}.")
    pots = await opened.balances(name=name, user=user, past=past, limit=limit + 1)
    pots, has_more = pots[:limit], len(pots) > limit
    if as_json:
        print_json({"limits": list(map(_limit_json, limits)), "pots": list(map(_pot_json, pots)), "more": has_more})
        return
    for each in limits:
        say(_describe(each))
    if limits and pots:
        say()
    if pots:
        print_table(("pot", ">limit", ">spent", ">held", ">uncertain"), (row for pot in pots for row in _rows(pot)))
    elif not limits:
        note(f"There are no budgets in {place_of(opened)}.")
    if has_more:
        note("There are more. Name a budget or a --user, or raise --limit.")


@app.command("reset-estimate")
@blocking
async def reset_estimate(
    model: Annotated[str, typer.Argument(metavar="PROVIDER:ID", help="As the ledger names it.")],
    store: StoreOption = None,
) -> None:
    """Stop enlarging a model's holds for a past bill that was above its hold."""
    opened, key = await existing_store(store), correction_key(model)
    if await opened.get_documents(key) == [None]:
        raise ConfigError(f"The holds of {model!r} are not enlarged in {place_of(opened)}.")
    await opened.update_document(key, lambda _: None)
    say("Reset. A process that is running keeps its larger holds until they fade or it restarts.")


def _print_limit(limit: Limit, store: Store, as_json: bool) -> None:
    if as_json:
        print_json(_limit_json(limit))
    else:
        say(_describe(limit))
        note(f"Saved in {place_of(store)}", "dim")


def _describe(limit: Limit) -> str:
    amounts = [] if limit.limit_pico is None else [f"${to_usd(limit.limit_pico):,f}"]
    amounts += [] if limit.limit_tokens is None else [f"{limit.limit_tokens:,} tokens"]
    whose = f" for user {limit.user!r}" if limit.user else f" for each {limit.per}" if limit.per else ""
    return f"Budget {limit.name!r}: {' and '.join(amounts)}{f' a {limit.period}' if limit.period else ''}{whose}"


def _limit_json(limit: Limit) -> dict[str, Any]:
    scope = {"name": limit.name, "user": limit.user, "per": limit.per, "period": limit.period}
    return scope | {"usd": to_usd(limit.limit_pico), "tokens": limit.limit_tokens}


def _pot_json(pot: Balance) -> dict[str, Any]:
    amounts = {name: amount_json(getattr(pot, name)) for name in ("spent", "held", "uncertain")}
    return {"pot": pot.pot, "limit": {"usd": to_usd(pot.limit_pico), "tokens": pot.limit_tokens}, **amounts}


def _rows(pot: Balance) -> list[list[str]]:
    """One for each unit that the pot limits."""
    amounts, rows = (pot.spent, pot.held, pot.uncertain), []
    if pot.limit_pico is not None:
        rows.append([pot.pot, dollars(to_usd(pot.limit_pico)), *(dollars(each.usd) for each in amounts)])
    if pot.limit_tokens is not None:
        rows.append([pot.pot, f"{pot.limit_tokens:,} tokens", *(count(each.tokens) for each in amounts)])
    return rows
