"""How a hold ends: settled at the real cost, voided, or charged as uncertain. Nothing here does I/O.

A provider's report is checked against what was sent and received. The part of a hold that the report does not
account for stays charged as uncertain, so the charge is never less than the bill.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from symloop.budget import Hold, Settlement
from symloop.errors import ProviderError, UsageError
from symloop.messages import Message, Reply, Text, Thinking, ToolCall
from symloop.metering.plausibility import is_believable, least_tokens
from symloop.models import Model
from symloop.money import NOTHING, Amount
from symloop.usage import Usage


class HoldParts(NamedTuple):
    """What a hold was taken for, apart from its prompt."""

    output: Amount
    allowance: Amount = NOTHING


def settlement_for(
    reply: Reply, *, hold: Hold, model: Model, parts: HoldParts | None = None, least_input_tokens: int = 1
) -> Settlement:
    """How a hold ends once its reply is in. Any process that has the hold and the reply can work this out.

    Without the hold's `parts`, a report that falls short leaves all the rest of the hold uncertain.
    """
    reported = reply.usage
    if reported is None or not reported.total_tokens:  # No real call counts nothing, so zeros mean unreported.
        return Settlement("uncertain", hold.amount, reason="no_usage")
    if not reply.billed:
        return Settlement("settled", NOTHING, reported)

    usage, unreported, reason = _believed(reported, reply.message, hold, parts, least_input_tokens)
    if not usage.total_tokens:
        return Settlement("uncertain", hold.amount, reason=reason)
    amount = Amount(model.cost(usage), usage.total_tokens)
    if reason and reported.reported_cost is not None and amount.pico is not None:
        # A host that miscounts still bills at least the cost that it states.
        amount = Amount(max(amount.pico, model.cost(reported) or 0), amount.tokens)
    if amount.pico is None and hold.amount.pico is not None:  # The provider called a model that has no known price.
        return Settlement("uncertain", Amount(hold.amount.pico, amount.tokens), usage, "no_price")
    if reason:
        rest_of_hold = hold.amount.less(amount)
        unconfirmed = rest_of_hold.less(rest_of_hold.less(unreported))  # The smaller of the two.
        return Settlement("settled", amount, usage, reason, unconfirmed=unconfirmed)
    return Settlement("settled", amount, usage)


def settlement_after(error: BaseException, *, hold: Hold, at_most: Amount) -> Settlement:
    """How a hold ends when its request fails. `at_most` is the worst case, given how far the reply had come."""
    reason = error.kind if isinstance(error, ProviderError) else type(error).__name__
    if isinstance(error, ProviderError) and not error.maybe_billed:
        return Settlement("voided", NOTHING, reason=reason)
    # Once any count has proved impossible, the earlier ones are no evidence either.
    return Settlement("uncertain", hold.amount if isinstance(error, UsageError) else at_most, reason=reason)


def saving_of(usage: Usage, model: Model, *, is_refresh: bool) -> int:
    """The picodollars that caching saved on a call. They are negative for a write, and for a keep-alive."""
    if model.prices is None:
        return 0
    uncached = Usage(
        usage.input_tokens, usage.output_tokens, web_searches=usage.web_searches, surcharges=usage.surcharges
    )
    return (0 if is_refresh else model.prices.cost(uncached)) - model.prices.cost(usage)


def _believed(
    usage: Usage, message: Message, hold: Hold, parts: HoldParts | None, least_input_tokens: int
) -> tuple[Usage, Amount, str]:
    """The usage without the counts that cannot be true, the most that it leaves out, and a label for why."""
    output, allowance = parts or HoldParts(hold.amount, hold.amount)
    unreported, reason = (allowance, "unreported_tools") if usage.unreported_tools else (NOTHING, "")
    if not is_believable(usage.input_tokens, least_input_tokens):
        usage = Usage(0, usage.output_tokens, web_searches=usage.web_searches, surcharges=usage.surcharges)
        unreported, reason = hold.amount.less(output) if parts else hold.amount, "false_usage"
    if not is_believable(usage.output_tokens, _least_output_tokens(message)):
        usage = replace(usage, output_tokens=0, reported_cost=None, parts=())
        unreported, reason = unreported.plus(output), "false_usage"
    return usage, unreported, reason


def _least_output_tokens(message: Message) -> int:
    tokens = 0
    for block in message.blocks:
        if isinstance(block, ToolCall):
            tokens += least_tokens(block.arguments_json)
        elif isinstance(block, Text | Thinking):
            tokens += least_tokens(block.text)
    return tokens
