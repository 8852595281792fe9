"""Asking for a hold, and the rule that decides what is granted.

A hold is granted only if, in every pot, spent + uncertain + held + the hold + `keep_free` stays within the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from symloop.budget.balance import Balance
from symloop.budget.pots import Pot
from symloop.budget.refusal import Exhausted
from symloop.budget.scope import NO_TAGS
from symloop.errors import ConfigError
from symloop.money import NOTHING, Amount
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
    """Whether to wait when only other holds are in the way."""
    is_queued: bool = False
    """Whether the request is sent only once its hold is on a receipt. If its process dies first, it costs nothing."""
    agent: str = ""
    """This and the fields after it label the call in the ledger and in spend reports."""
    user: str | None = None
    session: str | None = None
    tags: Mapping[str, str] = NO_TAGS

    def amount_for(self, output_tokens: int) -> Amount:
        """The worst case under this output limit."""
        return self.fixed.plus(self.per_output_token, output_tokens)


class Hold(NamedTuple):
    """Money and tokens reserved for one request, which may be sent with an output limit of `output_tokens`."""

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
    unconfirmed: Amount = NOTHING
    """For a settled call: what stays charged as uncertain on top of `amount`, until it is reconciled."""
    saved_pico: int = 0
    """How much more the call would have cost with no cache. It is negative when the call mostly wrote to it."""


def distinct(pots: Iterable[Pot]) -> tuple[Pot, ...]:
    """Each pot once, with the tightest of the limits that it came with."""
    by_key: dict[str, Pot] = {}
    for pot in pots:
        twin = by_key.setdefault(pot.key, pot)
        if twin is not pot:
            by_key[pot.key] = Pot(
                key=pot.key,
                limit_pico=tighter_limit(pot.limit_pico, twin.limit_pico),
                limit_tokens=tighter_limit(pot.limit_tokens, twin.limit_tokens),
                budget=pot.budget,
            )
    return tuple(by_key.values())


def grant(request: HoldRequest, balances: Sequence[Balance]) -> tuple[int, list[str]]:
    """The output limit that every pot can afford, and the pots where other holds must end first.

    Raises `Exhausted` if a pot could not afford the smallest output limit even with no other hold.
    """
    output_tokens = request.max_output_tokens
    fewest_tokens = min(request.min_output_tokens, output_tokens)
    rooms = []
    for balance in balances:
        held, spent, uncertain = balance.totals
        for unit, limit in (("pico", balance.limit_pico), ("tokens", balance.limit_tokens)):
            if limit is None:
                continue
            fixed, per_token = getattr(request.fixed, unit), getattr(request.per_output_token, unit)
            keep_free = getattr(request.keep_free, unit)
            if fixed is None or per_token is None or keep_free is None:
                raise ConfigError(
                    f"The {balance.label} is in dollars, but {request.model} has no known price. Give it with "
                    "`symloop.register_model(name, prices=Prices.per_million(...))`, or limit tokens instead."
                )
            room_for_output = limit - getattr(spent, unit) - getattr(uncertain, unit) - keep_free - fixed
            if room_for_output < per_token * fewest_tokens:
                raise refusal(request, balance)
            if per_token:
                output_tokens = min(output_tokens, room_for_output // per_token)
            rooms.append((balance.pot, room_for_output - getattr(held, unit), per_token))
    return output_tokens, [pot for pot, room, per_token in rooms if room < per_token * output_tokens]


def refusal(request: HoldRequest, balance: Balance) -> Exhausted:
    """The error for a request that does not fit in a pot."""
    smallest = request.amount_for(min(request.min_output_tokens, request.max_output_tokens))
    return Exhausted(balance, needed=smallest.plus(request.keep_free))


def tighter_limit(left: int | None, right: int | None) -> int | None:
    """The lower of two limits, of which None is no limit."""
    return right if left is None else left if right is None else min(left, right)
