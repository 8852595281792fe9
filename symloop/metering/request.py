"""What a paid call needs to know of a request. An agent's conversation and a raw body can both provide it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from symloop.budget import Hold
from symloop.budget.bound import Allowance
from symloop.cache import Markers, Outline, Plan
from symloop.messages import Purpose, Reply
from symloop.models import Model
from symloop.money import Amount
from symloop.providers.base import Account, Progress

READS_ON_S = 300.0
"""Long enough for the default output limit at the usual speed of a large model."""


class PromptSize(NamedTuple):
    """The most tokens that a prompt can count, in two parts that add up."""

    reported: int
    """What the provider counted for an earlier request that this one starts with, or else 0."""
    bound: int
    """An upper bound on the rest."""
    has_document: bool = False
    """Whether the rest has a PDF, whose bound is so loose that it is always worth asking the provider to count."""
    least: int = 1
    """The fewest tokens that the whole prompt can count, from `least_tokens`. A report of far fewer is not believed."""


class MarkedBody(Protocol):
    """A request's bytes with their cache markers. Only the output limit is still open, since the hold decides it."""

    def sha256(self, max_output_tokens: int) -> str:
        """The hex digest of the exact body with this output limit. It may be called from another thread."""

    async def send(self, hold: Hold, progress: Progress) -> Reply:
        """Make exactly one attempt, with `hold.output_tokens` as the output limit, and parse the reply.

        Raise `ProviderError` if it fails, or `UsageError` for counts that cannot be true.
        """

    async def count_tokens(self) -> int | None:
        """The provider's own free estimate of the prompt, if it gives one."""


@dataclass(kw_only=True, slots=True)
class MeteredRequest(ABC):
    """One request to one model. It outlines itself for the strategy, bounds itself for the hold, and encodes itself."""

    model: Model
    account: Account
    outline: Outline
    size: PromptSize
    max_output_tokens: int
    """The output limit that is wanted. A tight budget may grant less."""
    min_output_tokens: int = 1
    """The lowest output limit that the provider accepts for this request."""
    surcharges: Sequence[str] = ()
    """The options that change the price, named as in `Usage.surcharges`."""
    hosted_tools: Sequence[str] = ()
    """The names of the tools that the provider runs itself. Nothing in the request bounds what they cost."""
    allowance: Allowance | None = None
    """The most that those tools may add."""
    findable_tokens: int = 0
    """The most that the provider's tool search may add to the prompt, or 0 if no tool is deferred."""
    pinned: Markers = ()
    """The caller's own markers, which stay where they are."""
    pinned_automatic: str | None = None
    """The TTL of the caller's own top-level marker."""
    lasting_blocks: int | None = None
    """How many leading blocks will be sent again, where the request ends in some that will not."""
    cache_namespace: str | None = None
    """Requests of one account share cache entries only within a namespace."""

    @abstractmethod
    def encode(self, plan: Plan, *, prefers_stream: bool) -> MarkedBody:
        """The body with the plan's markers.

        `prefers_stream` means that other requests wait to read what this one writes to the cache. They can go as soon
        as its response begins, which only a stream shows.
        """


class FollowUp(NamedTuple):
    """A call that must still fit the budgets after this one, so that a task can end with an answer."""

    added_tokens: int
    """How much larger its prompt is expected to be."""
    max_output_tokens: int
    last_charge: Amount | None = None
    """What the request before this one was charged, where this one extends it and so should cost about as much."""
    thinking_tokens: int = 0
    """How much the model is expected to think before it answers."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Terms:
    """The conditions on which a caller wants a request to go ahead."""

    purpose: Purpose = "step"
    """For the ledger, the events and the cache planner."""
    useful_output_tokens: int = 256
    """A tight budget may lower the output limit, but not so far that fewer tokens than this are left for the reply."""
    waits_for_room: bool = True
    """Whether to wait when only other calls' holds are in the way."""
    follow_up: FollowUp | None = None
    saves_if_refused: bool = True
    """Whether the outbox is saved although no hold is granted."""
    reports_text: bool = True
    """Whether a streamed reply's text goes out as events."""
    on_arguments: Callable[[int, str, str], None] | None = None
    """Is given each piece of a streamed tool call's arguments, after the call's number in the reply and its name."""
    reads_on_s: float = READS_ON_S
    """For how long the reply is still read after its caller was cancelled. With 0, the request is cancelled at once."""
    keeps_reply_s: float = 0
    """For how long a cancelled caller first waits, so that a reply which it is billed for anyway is kept."""
    is_queued: bool = False
    """Whether the request waits in a provider's queue, as in a batch, and so may outlive this process.

    If sending it is interrupted, the hold then stays open, and it is the body that must end it or hand it on.
    """
