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
from symloop.config.spelling import check_keywords
from symloop.config.subclasses import check_subclass, tool_methods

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
    "check_keywords",
    "check_settings",
    "check_subclass",
    "name_of",
    "read_parts",
    "snapshot",
    "tool_methods",
]
