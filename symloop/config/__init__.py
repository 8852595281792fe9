"""What callers give an agent: its settings, and instructions and prompts as they write them."""

from symloop.config.inputs import MAX_TEXT_CHARS, Parts, PromptPart, UserPrompt, read_parts
from symloop.config.settings import Budgets, CacheChoice, Settings, Subscriber, budgets_in

__all__ = [
    "MAX_TEXT_CHARS",
    "Budgets",
    "CacheChoice",
    "Parts",
    "PromptPart",
    "Settings",
    "Subscriber",
    "UserPrompt",
    "budgets_in",
    "read_parts",
]
