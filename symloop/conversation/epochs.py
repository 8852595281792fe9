"""Whether a request extends the one before it.

An epoch is a series of requests with one model, one account and one *head*, which is the tools and the instructions.
Both the cache and the model's thinking are bound to all three, so a new epoch writes the cache again and sends none of
the thinking that came before it.

Some models take a change of head as a message. The epoch then goes on: its requests keep the head that it began with,
and the change is appended to the conversation.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from symloop.budget import USUAL_BYTES_PER_TOKEN
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.live import live
from symloop.conversation.models import ModelList
from symloop.conversation.packing import unpack
from symloop.conversation.toolbox import Toolbox
from symloop.errors import ErrorCause, ProviderError
from symloop.events import EpochReason
from symloop.messages import Message
from symloop.models import ttl_seconds
from symloop.providers import HeadChange, Provider, RequestHead
from symloop.session import Epoch, HeadChanged, PackedHead, Session, Step

# Replaced instructions stay in the prompt. Past this size, and that of the conversation, it is better to start afresh.
MAX_APPENDED_TOKENS = 25_000


class Continuation(NamedTuple):
    """How the next request goes on from the session."""

    head: EncodedRequest
    epoch: Epoch
    """The session's own, or a new one that is recorded if the request succeeds."""
    change_note: Message | None = None
    """Tells the model of a changed head. It is sent after the messages."""
    change_record: HeadChanged | None = None
    holds_changes: bool = False
    """Whether the request has a change of head among its messages, new or old."""

    def may_be_why_refused(self, error: ProviderError) -> bool:
        """Whether the changes could be what the endpoint objects to. A gateway may not know what its model takes."""
        is_first_try = self.change_note is not None and error.cause is ErrorCause.HISTORY
        return self.holds_changes and (error.cause is ErrorCause.REQUEST or is_first_try)


def continuation(
    session: Session, toolbox: Toolbox, models: ModelList, *, now: float, may_append: bool
) -> Continuation:
    """Go on in the session's epoch if that is possible and pays, and otherwise start a new one."""
    provider, epoch, change = models.current, session.epoch, session.head_change
    head = toolbox.head(provider)
    if epoch and epoch.model == provider.model.name and _may_be_the_same(epoch.account, provider.account_id):
        if change is None and epoch.prefix == _prefix_of(head, models):
            return Continuation(head, epoch)
        if epoch.head and not toolbox.pinned:  # The caller's own markers name blocks of today's head.
            first_head = _first_head(session, epoch.head, toolbox, provider)
            is_unchanged = change is not None and change.prefix == head.prefix
            if _prefix_of(first_head, models) == epoch.prefix:
                if is_unchanged:
                    return Continuation(first_head, epoch, holds_changes=True)
                if may_append and (appended := _with_change(session, toolbox, first_head, head.prefix, now)):
                    return appended
    return fresh_start(session, toolbox, models, may_append=may_append)


def fresh_start(session: Session, toolbox: Toolbox, models: ModelList, *, may_append: bool) -> Continuation:
    """A new epoch with today's head."""
    provider, head = models.current, toolbox.head(models.current)
    # An imported history has no epoch. Its thinking is sent, which keeps its cache, and is set aside if it is rejected.
    is_imported = session.epoch is None and not session.was_compacted
    rules = provider.model.rules
    new_epoch = Epoch(
        model=provider.model.name,
        prefix=_prefix_of(head, models),
        stale_messages=0 if is_imported else len(session.messages),
        tools_tokens=head.tools_tokens,
        instructions_tokens=head.totals[0].guess_tokens - head.tools_tokens,
        account=provider.account_id,
        head=toolbox.packed() if may_append and (rules.appends_instructions or rules.appends_tools) else None,
    )
    return Continuation(head, new_epoch)


def reason_for(new_epoch: Epoch, session: Session) -> EpochReason | None:
    """Why the session leaves its epoch for this one. None for its first."""
    if session.epoch is None:
        return "compaction" if session.was_compacted else None
    if session.epoch.model != new_epoch.model:
        return "model"
    return "prefix" if _may_be_the_same(session.epoch.account, new_epoch.account) else "account"


def _prefix_of(head: EncodedRequest, models: ModelList) -> str:
    # Two accounts in one list are told apart by their place too, since an account does not always have an id.
    return head.prefix + "+" * models.repeats


def _first_head(session: Session, packed: PackedHead, toolbox: Toolbox, provider: Provider) -> EncodedRequest:
    """The head that the epoch began with. It is encoded once, and not at each step."""
    state, key = live(session), (packed, provider, toolbox.options)
    if state.first_head is None or state.first_head[0] != key:
        state.first_head = key, toolbox.earlier_head(provider, packed)
    return state.first_head[1]


def _with_change(
    session: Session, toolbox: Toolbox, first_head: EncodedRequest, prefix: str, now: float
) -> Continuation | None:
    """The epoch with today's head appended as a change, if the model takes that and it costs less than a new epoch."""
    epoch, earlier, step = session.epoch, session.head_change, session.last_step
    assert epoch is not None and epoch.head is not None
    if not (step and step.usage and _may_be_warm(session, first_head, now)) or session.messages[-1].role != "user":
        return None
    told, wanted = unpack(earlier.head if earlier else epoch.head), RequestHead(toolbox.layers, toolbox.specs, {})
    change = HeadChange.between(told, wanted)
    if change is None or not first_head.wire.can_append(change):
        return None

    tokens, appended_tokens = _tokens(change.instructions or ()), earlier.appended_tokens if earlier else 0
    history_tokens = max(0, step.usage.input_tokens - first_head.totals[0].guess_tokens - appended_tokens)
    # A new epoch would still read the layers ahead of the first that changed, unless the tools changed too.
    pairs = () if change.added or change.removed else zip(told.instructions, wanted.instructions, strict=False)
    same_layers = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if tokens > _tokens(wanted.instructions[same_layers:]) + history_tokens:
        return None
    if appended_tokens + tokens > max(MAX_APPENDED_TOKENS, history_tokens):
        return None
    record = HeadChanged(prefix=prefix, head=toolbox.packed(), appended_tokens=appended_tokens + tokens)
    return Continuation(first_head, epoch, change.to_message(), record, holds_changes=True)


def _may_be_warm(session: Session, head: EncodedRequest, now: float) -> bool:
    """Whether the last call is recent enough for an entry with the model's longest TTL to be alive."""
    ttls = head.wire.model.rules.ttls or ("1h",)
    last_call = next(record for record in reversed(session.log) if isinstance(record, Step))
    return now - last_call.started_at < ttl_seconds(ttls[-1])


def _tokens(texts: Sequence[str]) -> int:
    return sum(map(len, texts)) // USUAL_BYTES_PER_TOKEN


def _may_be_the_same(account: str, other: str) -> bool:
    return account == other or not (account and other)
