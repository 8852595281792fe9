"""What callers give an agent: its settings, and instructions and prompts as they write them."""

from symloop.config.inputs import MAX_TEXT_CHARS, Parts, PromptPart, UserPrompt, read_parts
from symloop.config.settings import (
    AgentKeywords,
    Budgets,
    CacheChoice,
    InstructionLayer,
    Settings,
    budgets_in,
    check_settings,
    name_of,
    snapshot,
)
from symloop.config.spelling import check_attributes, check_keywords

__all__ = [
    "MAX_TEXT_CHARS",
    "AgentKeywords",
    "Budgets",
    "CacheChoice",
    "InstructionLayer",
    "Parts",
    "PromptPart",
    "Settings",
    "UserPrompt",
    "budgets_in",
    "check_attributes",
    "check_keywords",
    "check_settings",
    "name_of",
    "read_parts",
    "snapshot",
]
