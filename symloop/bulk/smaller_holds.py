"""Smaller holds under a tight cap.

A hold is mostly the price of the output limit, which is usually far above any reply of the job. With a lower limit,
many more requests fit the cap at once. A reply that this cuts off is not kept, and is asked for again in full.
"""

from __future__ import annotations

from dataclasses import replace

from symloop.bulk.choice import typical_rates
from symloop.bulk.experience import Experience
from symloop.messages import Reply, Stop
from symloop.metering import MeteredRequest, PaidCall, Receipt
from symloop.money import Amount

_HEADROOM, _LEAST_TOKENS, _REPLIES_TO_JUDGE_BY = 4, 1024, 4


def likely_hold(request: MeteredRequest) -> Amount:
    """About what the request's hold will be, at the usual price."""
    tokens, limit = request.size.reported + request.size.bound, request.max_output_tokens
    rates = typical_rates(request.model, tokens)
    return Amount(tokens * rates.write_at() + limit * rates.output, tokens + limit)


def sufficient_limit(request: MeteredRequest, experience: Experience) -> int:
    """An output limit that is well above the longest reply so far, and no higher than the request's own."""
    if experience.replies < _REPLIES_TO_JUDGE_BY:
        return request.max_output_tokens
    enough = max(_LEAST_TOKENS, _HEADROOM * experience.longest_reply_tokens)
    return min(request.max_output_tokens, request.min_output_tokens - 1 + enough)


def shortened(call: PaidCall, limit: int) -> PaidCall:
    """The call with this output limit. Its session gets nothing of a reply that `is_cut_off`."""

    def keep(receipt: Receipt) -> Reply:
        return receipt.reply if is_cut_off(receipt.reply) else call.keep(receipt)

    return replace(call, request=replace(call.request, max_output_tokens=limit), keep=keep)


def counted(call: PaidCall) -> PaidCall:
    """The call, held by the provider's free count of a new prompt. Our own bound is about four times as much."""
    size = call.request.size
    if size.reported:
        return call
    return replace(call, request=replace(call.request, size=size._replace(has_document=True)))  # As for a PDF.


def is_cut_off(reply: Reply) -> bool:
    """Whether the reply ended at its output limit."""
    return reply.stop is Stop.OUTPUT_LIMIT
