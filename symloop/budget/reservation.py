"""Asking for a hold, and the rule that decides what is granted.

A hold is granted only if, in every pot, spent + uncertain + held + the hold + `keep_free` stays within the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from symloop.budget.balance import HELD, SPENT, UNCERTAIN, Balance, Exhausted
from symloop.budget.pots import Pot
from symloop.errors import ConfigError
from symloop.money import Amount
from symloop.usage import Usage


class HoldRequest(NamedTuple):
    """The worst case of one request. Its id is the caller's, and unique, so that asking again is safe."""

    id: str
    pots: tuple[Pot, ...]
    model: str
    purpose: str
    fixed: Amount
    per_output_token: Amount
    max_output_tokens: int
    min_output_tokens: int
    keep_free: Amount
    """Must remain after this hold, as room for a closing answer. It is not itself held."""
    request_hash: Callable[[int], str]
    """The hex SHA-256 of the body for a granted output limit. Called from any thread."""
    wait: bool = True


class Hold(NamedTuple):
    id: str
    amount: Amount
    output_tokens: int
    request_hash: str
    pots: tuple[Pot, ...] = ()


class Settlement(NamedTuple):
    """How a hold ends. `reason` goes in the ledger, so it is a label and never the text of an error."""

    kind: Literal["settled", "voided", "uncertain"]
    amount: Amount
    usage: Usage | None = None
    reason: str = ""


def distinct(pots: Iterable[Pot]) -> tuple[Pot, ...]:
    """Each pot once, with the tightest of the limits that it came with."""
    by_key: dict[str, Pot] = {}
    for pot in pots:
        twin = by_key.setdefault(pot.key, pot)
        if twin is not pot:
            pico, tokens = _least(pot.limit_pico, twin.limit_pico), _least(pot.limit_tokens, twin.limit_tokens)
            by_key[pot.key] = Pot(pot.key, pico, tokens, pot.budget)
    return tuple(by_key.values())


def grant(ask: HoldRequest, balances: Sequence[Balance]) -> tuple[int, list[str]]:
    """The output limit that every pot can afford, and the pots where other holds must end first."""
    output_tokens = ask.max_output_tokens
    floor = min(ask.min_output_tokens, output_tokens)
    rooms = []
    for balance in balances:
        for unit, limit in enumerate((balance.limit_pico, balance.limit_tokens)):
            if limit is None:
                continue
            fixed, each, keep_free = ask.fixed[unit], ask.per_output_token[unit], ask.keep_free[unit]
            if fixed is None or each is None or keep_free is None:
                raise ConfigError(
                    f"The {balance.label} is in dollars, but {ask.model} has no known price. Give it with "
                    "`symloop.register_model(name, prices=Prices.per_million(...))`, or limit tokens instead."
                )
            room = limit - balance.totals[SPENT + unit] - balance.totals[UNCERTAIN + unit] - keep_free - fixed
            if room < each * floor:
                raise Exhausted(balance)
            if each:
                output_tokens = min(output_tokens, room // each)
            rooms.append((balance.pot, room - balance.totals[HELD + unit], each))
    return output_tokens, [pot for pot, room, each in rooms if room < each * output_tokens]


def _least(left: int | None, right: int | None) -> int | None:
    return right if left is None else left if right is None else min(left, right)
