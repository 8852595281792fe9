"""What the provider holds for a client: earlier replies, their items, files and containers.

A request can name these by id, so its bytes neither bound its size nor show whose data it reads. The meter notes each
id that a reply gives, with the user and the tokens that it stands for.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from cachetools import LRUCache

from symloop.meter.apis import CHAT, MESSAGES
from symloop.meter.body import Body
from symloop.store import Store
from symloop.usage import Usage

MAX_REMEMBERED_IDS = 50_000

_ID_FIELDS = ("file_id", "file_ids", "container", "container_id", "vector_store_ids", "skill_id")
_HOLDERS_OF_IDS = ("container", "environment", "skills", "input_image_mask")
# These items carry all of their content, so their id only names them.
_WHOLE_ITEMS = ("message", "function_call", "custom_tool_call", "additional_tools", "configuration_update")


class Reference(NamedTuple):
    """An id in a request."""

    id: str
    adds_tokens: bool = False
    """Whether it stands for a part of the prompt. The size of a file is bounded with the block that names it."""


class Held(NamedTuple):
    """What an id stands for."""

    tokens: int | None
    """The most that it adds to a prompt; None if the provider did not say."""
    hosted_tools: tuple[str, ...] = ()
    """The tools of a thread, which later requests use without naming them."""


def history_id(body: Body) -> str | None:
    """The id of the earlier history that the request continues, if the provider holds that."""
    conversation = body.option("conversation").get("id") or body.options.get("conversation")
    found = body.option("thread").get("previous_message_id") or body.options.get("previous_response_id") or conversation
    return str(found) if found else None


def references_in_options(body: Body) -> list[Reference]:
    """The ids in a request's options."""
    history = history_id(body)
    return [*([Reference(history, adds_tokens=True)] if history else ()), *map(Reference, ids_in(body.options))]


def reference_to_item(item: dict[str, Any]) -> list[Reference]:
    """The id of a Responses item, if the provider looks its content up."""
    kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    is_whole = kind in _WHOLE_ITEMS or kind.endswith("_output") or item.get("encrypted_content")
    return [] if is_whole or not item.get("id") else [Reference(str(item["id"]), adds_tokens=True)]


def ids_in(part: Mapping[str, Any]) -> Iterator[str]:
    """The files, containers, vector stores and skills that a part, a tool or the options name."""
    for name in part.keys() & {*_ID_FIELDS, *_HOLDERS_OF_IDS}:
        for value in part[name] if isinstance(part[name], list) else [part[name]]:
            if isinstance(value, str) and name in _ID_FIELDS:
                yield value
            elif isinstance(value, dict) and value.get("type") != "anthropic":  # Its own skills are everyone's.
                yield from [str(value["id"])] if value.get("id") else ()
                yield from ids_in(value)


def held_after(
    body: Body, response: Mapping[str, Any], usage: Usage | None, hosted_tools: tuple[str, ...]
) -> dict[str, Held]:
    """The ids that the provider keeps for this reply."""
    held = {made: Held(None) for made in _made_ids(response)} if hosted_tools else {}
    is_kept = "thread" in body.options if body.api is MESSAGES else body.options.get("store") is not False
    if is_kept and body.api is not CHAT:
        # What a hosted tool found counts as input, and comes back with its item.
        all_tokens = usage.total_tokens if usage else None
        item_tokens = usage.output_tokens if usage and not hosted_tools else all_tokens
        held |= {item["id"]: Held(item_tokens) for item in response.get("output") or () if item.get("id")}
        if response.get("id"):
            held[response["id"]] = Held(all_tokens, hosted_tools if body.api is MESSAGES else ())
    return held


def _made_ids(value: object) -> Iterator[str]:
    """The files and containers in the provider's own part of a reply. The model could write any id as an argument."""
    if isinstance(value, list):
        for each in value:
            yield from _made_ids(each)
    elif isinstance(value, Mapping):
        yield from ids_in(value)
        for name in ("content", "output", "outputs", "annotations"):
            yield from _made_ids(value.get(name))


class HeldIds:
    """Each user's ids: the latest in memory, and all of them in a store that outlives the process."""

    def __init__(self, store: Store | None) -> None:
        self._store = store if store and store.durable else None
        self._lock = threading.Lock()
        self._recent: LRUCache[tuple[str, ...], Held] = LRUCache(MAX_REMEMBERED_IDS)

    async def find(self, user: str | None, ids: Collection[str]) -> dict[str, Held]:
        """Those of the ids that replies to this user have given."""
        keys = {held_id: _key(user, held_id) for held_id in ids}
        with self._lock:
            found = {held_id: self._recent[key] for held_id, key in keys.items() if key in self._recent}
        if self._store and (missing := [held_id for held_id in keys if held_id not in found]):
            stored = await self._store.get_documents(*[keys[held_id] for held_id in missing])
            for held_id, document in zip(missing, stored, strict=True):
                if document:
                    found[held_id] = Held(document["tokens"], tuple(document["hosted_tools"]))
        return found

    def add(self, user: str | None, held: Mapping[str, Held]) -> dict[tuple[str, ...], Any]:
        """Note the ids of a reply. Returns the documents that the caller must save in the store."""
        by_key = {_key(user, held_id): each for held_id, each in held.items()}
        with self._lock:
            self._recent.update(by_key)
        return {key: {"version": 1, **each._asdict()} for key, each in by_key.items()} if self._store else {}


def _key(user: str | None, held_id: str) -> tuple[str, ...]:
    return ("user", user or "", "held", sha256(held_id.encode()).hexdigest()[:32])
