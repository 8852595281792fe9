"""Recognising conversations. Clients send no id, so a request is matched with the earlier one that it goes on from.

A wrong match may cost money, but never validity: a hold counts on an earlier size only where the digests agree.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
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
        self._by_key: dict[Hashable, OrderedDict[Conversation, Prompt]] = {}
        self._remembered: OrderedDict[Conversation, tuple[set[Hashable], int]] = OrderedDict()
        """Each one's keys and bytes, oldest first."""
        self._bytes = 0

    def claim(self, prompt: Prompt, *, is_ping: bool = False) -> Conversation:
        """The conversation that the prompt goes on with, or a new one. It is busy until `release`."""
        # Two requests with the same messages are two conversations, unless the second only keeps the cache alive.
        most = len(prompt.message_digests) - (not is_ping)
        with self._lock:
            for messages in range(most, max(0, most - _NEWEST_ITEMS), -1):
                idle = [found for found in self._found(prompt.key(messages)) if not found[0].is_busy]
                if idle:
                    return self._take(min(idle, key=lambda found: found[1].head_digests != prompt.head_digests)[0])
            # It may be a retry, or an edited history that still has the last reply or the last messages.
            for key in chain([_unanswered_key(prompt)], _keys_after_edit(prompt)):
                if same := next((each for each, _ in self._found(key) if not each.is_busy), None):
                    return self._take(same)
            return self._branch_off(prompt) or Conversation(prompt.owner)

    def claim_by_reply(self, owner: Hashable, reply_id: str) -> Conversation:
        """The conversation whose last reply has this id, or a new one."""
        with self._lock:
            for conversation, _ in self._found((owner, reply_id)):
                return conversation.fork() if conversation.is_busy else self._take(conversation)
        return Conversation(owner)

    def remember(self, conversation: Conversation, answered: Answered) -> None:
        """Make this the conversation's last request."""
        owner, prompt = conversation.owner, answered.prompt
        digests = prompt.message_digests
        keys: set[Hashable] = {prompt.key(len(digests)), *[(owner, reply_id) for reply_id in answered.reply_ids]}
        if len(digests) > 2:
            keys |= {("opening", prompt.key(2)), (owner, *digests[-2:])}
        conversation.last = answered
        self._index(conversation, prompt, keys)

    def release(self, conversation: Conversation, prompt: Prompt) -> None:
        """Its request has ended. If that was a first one and failed, a retry is the same conversation."""
        if conversation.last is None:
            self._index(conversation, prompt, {_unanswered_key(prompt)})
        conversation.is_busy = False

    def _index(self, conversation: Conversation, prompt: Prompt, keys: set[Hashable]) -> None:
        size = BYTES_PER_CONVERSATION + BYTES_PER_BLOCK * max(len(prompt.outline), len(prompt.items))
        with self._lock:
            self._forget(conversation)
            self._remembered[conversation] = keys, size
            self._bytes += size
            for key in keys:
                self._by_key.setdefault(key, OrderedDict())[conversation] = prompt
            while self._bytes > MAX_REMEMBERED_BYTES:
                self._forget(next(iter(self._remembered)))

    def _branch_off(self, prompt: Prompt) -> Conversation | None:
        """The conversation that was rewound or forked, if one has the same first exchange."""
        relatives = self._found(("opening", prompt.key(2)))
        if not relatives:
            return None
        closest, its_prompt = max(relatives, key=lambda found: prompt.shared_messages(found[1]))
        shared = prompt.shared_messages(its_prompt)
        if not any(item.is_from_model for item in prompt.items[: prompt.head_count + shared]):
            return None
        only_the_end_differs = shared >= len(its_prompt.message_digests) - 1
        return self._take(closest) if only_the_end_differs and not closest.is_busy else closest.fork()

    def _found(self, key: Hashable) -> list[tuple[Conversation, Prompt]]:
        return list(islice(reversed(self._by_key[key].items()), _CANDIDATES)) if key in self._by_key else []

    def _take(self, conversation: Conversation) -> Conversation:
        conversation.is_busy = True
        # Behind the idle ones, since only the newest under a key are looked at.
        for key in self._remembered[conversation][0]:
            self._by_key[key].move_to_end(conversation, last=False)
        return conversation

    def _forget(self, conversation: Conversation) -> None:
        keys, size = self._remembered.pop(conversation, (set(), 0))
        self._bytes -= size
        for key in keys:
            del self._by_key[key][conversation]
            if not self._by_key[key]:
                del self._by_key[key]


def _unanswered_key(prompt: Prompt) -> Hashable:
    return "unanswered", prompt.key(len(prompt.message_digests))


def _keys_after_edit(prompt: Prompt) -> Iterator[Hashable]:
    owner = prompt.owner
    for item in reversed(prompt.items[-_NEWEST_ITEMS:]):
        yield from [(owner, call_id) for call_id in item.call_ids]
    digests = prompt.message_digests[-_NEWEST_ITEMS:]
    yield from [(owner, *digests[end - 2 : end]) for end in range(len(digests) - 1, 1, -1)]
