"""Whom a call is for: the ids and tags that choose its pots and label its ledger entries."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from symloop.errors import ConfigError

MAX_TAGS = 16
MAX_TAG_VALUE_LENGTH = 200
NO_TAGS: Mapping[str, str] = MappingProxyType({})

# Pot keys and spend reports already give these words a meaning.
_RESERVED_NAMES = ("agent", "day", "model", "month", "name", "none", "object", "run", "session", "user")
_TAG_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
TAG_NAME_RULE = (
    'A tag\'s name starts with a letter, has up to 64 letters, digits, "_", "." or "-", '
    f"and is none of: {', '.join(_RESERVED_NAMES)}."
)


class Scope(NamedTuple):
    """Everything that decides which pot a budget stands for, apart from the time."""

    run: str
    session: str
    user: str | None
    durable: bool
    """Whether the store outlives the process."""
    agent: str | None = None
    """The name of the agent or meter that makes the call. None if it has no store to share pots through."""
    declared: bool = False
    """Whether the budget is declared on that agent, rather than passed to one call."""
    tags: Mapping[str, str] = NO_TAGS


def is_tag_name(name: object) -> bool:
    """Whether `name` keeps to `TAG_NAME_RULE`."""
    return isinstance(name, str) and name.lower() not in _RESERVED_NAMES and bool(_TAG_NAME.fullmatch(name))


def check_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of the tags that a user gave. Raises `ConfigError` if one cannot be used."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise ConfigError(f'tags={tags!r:.60} is not a mapping. Write tags={{"tenant": "acme"}}.')
    if len(tags) > MAX_TAGS:
        raise ConfigError(f"There are {len(tags)} tags, and a call can have {MAX_TAGS}. Leave some out.")
    for name, value in tags.items():
        if not is_tag_name(name):
            raise ConfigError(f"{name!r:.70} cannot name a tag. {TAG_NAME_RULE}")
        if not (isinstance(value, str) and value.strip() and len(value) <= MAX_TAG_VALUE_LENGTH):
            raise ConfigError(
                f"The tag {name!r} has the value {value!r:.60}. Give text of 1 to {MAX_TAG_VALUE_LENGTH} characters, "
                "such as str(id)."
            )
    return dict(tags)
