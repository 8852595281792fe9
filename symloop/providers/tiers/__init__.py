"""The providers' slower and cheaper ways of serving a request, behind one interface. Start with `base.py`."""

from __future__ import annotations

from symloop.providers.anthropic import Anthropic
from symloop.providers.base import Provider, Wrapper
from symloop.providers.openai import OpenAI, OpenAIChat
from symloop.providers.tiers.anthropic import MessageBatches
from symloop.providers.tiers.base import QUEUE_IS_FULL, Outcomes, QueuedTier, Tier, not_run
from symloop.providers.tiers.openai import BackgroundWindow, FileBatches, Flex

__all__ = ["QUEUE_IS_FULL", "Outcomes", "QueuedTier", "Tier", "not_run", "tiers_of"]


def tiers_of(provider: Provider) -> list[Tier]:
    """The tiers that this provider's protocol has, quickest first. A model may have a price for only some of them."""
    while isinstance(provider, Wrapper):
        provider = provider.inner
    if not isinstance(provider, Anthropic | OpenAI | OpenAIChat) or provider.edits_body:
        return []  # The clouds have batch services of their own, with other protocols.
    if isinstance(provider, Anthropic):
        return [MessageBatches(provider)]
    windows = [BackgroundWindow(provider, hours) for hours in (2, 8)] if isinstance(provider, OpenAI) else []
    return [Flex(provider), *windows, FileBatches(provider)] if provider.model.platform.startswith("openai") else []
