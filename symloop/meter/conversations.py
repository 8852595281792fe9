"""Recognising conversations. Clients send no id, so a request is matched with the earlier one that it goes on from.

A wrong match may cost money, but never validity: a hold counts on an earlier size only where the digests agree.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice
from typing import NamedTuple

from symloop.cache import Planner, WaitKind
from symloop.meter.prompt import Prompt
from symloop.metering import KeepAlive
from symloop.usage import Usage

MAX_REMEMBERED_BYTES = 32 * 2**20
# Measured with tracemalloc, and rounded up.
BYTES_PER_CONVERSATION, BYTES_PER_BLOCK = 8000, 1000

# Many conversations can open alike, and a request adds few items. These limits keep a search short.
_CANDIDATES, _NEWEST_ITEMS = 16, 64


class Answered(NamedTuple):
    """A request that got its reply."""

    prompt: Prompt
    options_bytes: int
    usage: Usage | None
    """None unless it is a true measure of the prompt."""
    wait: WaitKind
    reply_ids: Sequence[str]
    """The ids by which the next request may name the reply: its own, and those of its tool calls."""


@dataclass(eq=False)
class Conversation:
    """What the meter remembers from one request to the next. It has no text."""

    owner: Hashable
    """The account and the user. Requests of different owners are never matched."""
    planner: Planner = field(default_factory=Planner)
    last: Answered | None = None
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    steps: int = 0
    is_busy: bool = True
    """Whether a request of its own is under way."""
    is_pinged_by_client: bool = False
    keep_alive: KeepAlive | None = None

    def fork(self) -> Conversation:
        """A new conversation that knows what this one has in the cache."""
        return Conversation(self.owner, Planner.restore([self.planner.snapshot(full=True)]), self.last)


class Conversations:
    """The latest conversations, within a limit in bytes. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[Hashable, dict[Conversation, Prompt]] = {}
        self._remembered: OrderedDict[Conversation, tuple[set[Hashable], int]] = OrderedDict()
        """Each one's keys and bytes, oldest first."""
        self._bytes = 0

    def claim(self, owner: Hashable, prompt: Prompt, *, is_ping: bool = False) -> Conversation:
        """The conversation that the prompt goes on with, or a new one. It is busy until `release`."""
        prefixes = _prefix_keys(owner, prompt)
        # Two requests with the same messages are two conversations, unless the second only keeps the cache alive.
        earlier_requests = reversed(prefixes[1:] if is_ping else prefixes[1:-1])
        with self._lock:
            for key in filter(self._by_key.__contains__, earlier_requests):
                alike = sorted(self._found(key), key=lambda found: found[1].head_digests != prompt.head_digests)
                if idle := next((each for each, _ in alike if not each.is_busy), None):
                    return self._take(idle)
            # It may be a retry, or an edited history that still has the last reply or the last messages.
            for other_key in chain([("unanswered", prefixes[-1])], _keys_after_edit(owner, prompt)):
                if idle := next((each for each, _ in self._found(other_key) if not each.is_busy), None):
                    return self._take(idle)
            return self._branch_off(prompt, prefixes) or Conversation(owner)

    def claim_by_reply(self, owner: Hashable, reply_id: str) -> Conversation:
        """The conversation whose last reply has this id, or a new one."""
        with self._lock:
            for conversation, _ in self._found((owner, reply_id)):
                return conversation.fork() if conversation.is_busy else self._take(conversation)
        return Conversation(owner)

    def remember(self, conversation: Conversation, answered: Answered) -> None:
        """Make this the conversation's last request."""
        owner, prompt = conversation.owner, answered.prompt
        prefixes, digests = _prefix_keys(owner, prompt), prompt.message_digests
        keys: set[Hashable] = {prefixes[-1], *[(owner, reply_id) for reply_id in answered.reply_ids]}
        if len(digests) > 2:
            keys |= {("opening", prefixes[2]), (owner, *digests[-2:])}
        conversation.last = answered
        self._index(conversation, prompt, keys)

    def release(self, conversation: Conversation, prompt: Prompt) -> None:
        """Its request has ended. If that was a first one and failed, a retry is the same conversation."""
        if conversation.last is None:
            self._index(conversation, prompt, {("unanswered", _prefix_keys(conversation.owner, prompt)[-1])})
        conversation.is_busy = False

    def _index(self, conversation: Conversation, prompt: Prompt, keys: set[Hashable]) -> None:
        size = BYTES_PER_CONVERSATION + BYTES_PER_BLOCK * max(len(prompt.outline), len(prompt.items))
        with self._lock:
            self._forget(conversation)
            self._remembered[conversation] = keys, size
            self._bytes += size
            for key in keys:
                self._by_key.setdefault(key, {})[conversation] = prompt
            while self._bytes > MAX_REMEMBERED_BYTES:
                self._forget(next(iter(self._remembered)))

    def _branch_off(self, prompt: Prompt, prefixes: list[int]) -> Conversation | None:
        """The conversation that was rewound or forked, if one has the same first exchange."""
        relatives = self._found(("opening", prefixes[2])) if len(prefixes) > 2 else []
        if not relatives:
            return None
        closest, its_prompt = max(relatives, key=lambda found: prompt.shared_messages(found[1]))
        shared = prompt.shared_messages(its_prompt)
        if not any(item.is_from_model for item in prompt.items[: prompt.head_count + shared]):
            return None
        only_the_end_differs = shared >= len(its_prompt.message_digests) - 1
        return self._take(closest) if only_the_end_differs and not closest.is_busy else closest.fork()

    def _found(self, key: Hashable) -> list[tuple[Conversation, Prompt]]:
        return list(islice(reversed(self._by_key.get(key, {}).items()), _CANDIDATES))

    def _take(self, conversation: Conversation) -> Conversation:
        conversation.is_busy = True
        # Behind the idle ones, since only the newest under a key are looked at.
        for key in self._remembered[conversation][0]:
            if len(alike := self._by_key[key]) > _CANDIDATES:
                self._by_key[key] = {conversation: alike.pop(conversation), **alike}
        return conversation

    def _forget(self, conversation: Conversation) -> None:
        keys, size = self._remembered.pop(conversation, (set(), 0))
        self._bytes -= size
        for key in keys:
            del self._by_key[key][conversation]
            if not self._by_key[key]:
                del self._by_key[key]


def _prefix_keys(owner: Hashable, prompt: Prompt) -> list[int]:
    """Item `n` stands for the first `n` messages. The head is left out, so that a change to it is seen as one."""
    return list(accumulate(prompt.message_digests, lambda before, digest: hash((before, digest)), initial=hash(owner)))


def _keys_after_edit(owner: Hashable, prompt: Prompt) -> Iterator[Hashable]:
    for item in reversed(prompt.items[-_NEWEST_ITEMS:]):
        yield from [(owner, call_id) for call_id in item.call_ids]
    digests = prompt.message_digests[-_NEWEST_ITEMS:]
    yield from [(owner, *digests[end - 2 : end]) for end in range(len(digests) - 1, 1, -1)]
