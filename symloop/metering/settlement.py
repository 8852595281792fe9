"""How a hold ends: settled at the real cost, voided, or charged as uncertain. Nothing here does I/O."""

from __future__ import annotations

from symloop.budget import Hold, Settlement
from symloop.errors import ProviderError, UsageError
from symloop.messages import Reply
from symloop.models import Model
from symloop.money import NOTHING, Amount


def settlement_for(reply: Reply, *, hold: Hold, model: Model) -> Settlement:
    """How a hold ends once its reply is in. Any process that has the hold and the reply can work this out."""
    usage = reply.usage
    if usage is None or not usage.total_tokens:  # No real call counts nothing, so zeros mean unreported.
        return Settlement("uncertain", hold.amount, reason="no_usage")
    amount = Amount(model.cost(usage), usage.total_tokens) if reply.billed else NOTHING
    if amount.pico is None and hold.amount.pico is not None:  # The provider called a model that has no known price.
        return Settlement("uncertain", Amount(hold.amount.pico, amount.tokens), usage, "no_price")
    return Settlement("settled", amount, usage)


def settlement_after(error: BaseException, *, hold: Hold, at_most: Amount) -> Settlement:
    """How a hold ends when its request fails. `at_most` is the worst case, given what the reply had reported."""
    reason = error.kind if isinstance(error, ProviderError) else type(error).__name__
    if isinstance(error, ProviderError) and not error.maybe_billed:
        return Settlement("voided", NOTHING, reason=reason)
    # Once any count has proved false, the earlier ones are no evidence either.
    return Settlement("uncertain", hold.amount if isinstance(error, UsageError) else at_most, reason=reason)
