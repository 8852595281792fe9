"""The sizes and prices of a conversation's last request, against which the next one is judged."""

from __future__ import annotations

from typing import NamedTuple

from symloop.cache.outline import Outline
from symloop.cache.plan import Plan
from symloop.cache.waits import rates_for
from symloop.usage import Usage


class LastRequest(NamedTuple):
    """The last request that succeeded, refreshes apart. The defaults stand for none."""

    started_at: float = 0.0
    tokens: int = 0
    scale: float = 1.0
    """Its reported size over our estimate, by which later estimates are corrected."""
    cached_tokens: int = 0
    """What it read or wrote. It is an estimate unless `is_reported`."""
    is_reported: bool = False
    marked_tokens: int = 0
    """An estimate of what it asked to have cached."""
    last_marked: int = -1
    """The last block that it asked to have cached, or -1."""
    lasting: int = 0
    """How many of its blocks were to be sent again."""
    was_summary: bool = False
    refresh_pico: int = 0
    """What sending it again costs while its entry lives."""
    saving_pico: int = 0
    """What reading its entry saves over writing it again."""

    def followed_by(self, outline: Outline, plan: Plan, usage: Usage | None, *, started_at: float) -> LastRequest:
        """The same facts about the request that came after this one."""
        markers = plan.marked(outline)
        estimate = outline.blocks[-1].end if len(outline) else 0
        # A request that ran several model calls reports their sum, which is no measure of the prompt.
        is_a_sum = usage and (len(usage.parts) > 1 or usage.web_searches or usage.provider_tool_calls)
        measured = usage if usage and usage.input_tokens and not is_a_sum else None
        tokens = measured.input_tokens if measured else round(estimate * self.scale)
        scale = tokens / estimate if estimate else self.scale
        provider_manages = plan.policy.enabled and not outline.model.rules.slots
        last_marked = markers[-1].index if markers else plan.lasting - 1 if provider_manages else -1
        marked_tokens = round(outline.blocks[last_marked].end * scale) if last_marked >= 0 else 0
        reported = cached_tokens(measured) if markers else None
        cached = marked_tokens if reported is None else reported
        rates = rates_for(outline.model, tokens)
        return LastRequest(
            started_at=started_at,
            tokens=tokens,
            scale=scale,
            cached_tokens=cached,
            is_reported=reported is not None,
            marked_tokens=marked_tokens,
            last_marked=last_marked,
            lasting=plan.lasting,
            was_summary=plan.purpose == "summary",
            refresh_pico=cached * rates.read + (tokens - cached) * rates.input,
            saving_pico=cached * (rates.write_at() - rates.read),
        )


def cached_tokens(usage: Usage | None) -> int | None:
    """The tokens that were read or written, or None if the provider did not say."""
    if usage is None or usage.cache_read_tokens is None or usage.cache_write_tokens is None:
        return None
    return usage.input_tokens - usage.uncached_tokens
