"""When a request stops extending the one before it.

An epoch is a series of requests with one model, one account and one prefix. Thinking is bound to all three, so a new
epoch sends none of the thinking that came before it.
"""

from __future__ import annotations

from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.models import ModelList
from symloop.events import EpochReason
from symloop.session import Compaction, Epoch, Session


def epoch_for(session: Session, head: EncodedRequest, models: ModelList) -> Epoch:
    """The session's own epoch if a request with this head continues it, and otherwise a new one."""
    model, account = models.current.model.name, models.current.account_id
    # Two accounts in one list are told apart by their place too, since an account does not always have an id.
    prefix, epoch = head.prefix + "+" * models.repeats, session.epoch
    if epoch and (epoch.model, epoch.prefix) == (model, prefix) and _may_be_the_same(epoch.account, account):
        return epoch
    # An imported history has no epoch. Its thinking is sent, which keeps its cache, and is set aside if it is rejected.
    is_imported = epoch is None and not _was_compacted(session)
    return Epoch(
        model=model,
        prefix=prefix,
        stale_messages=0 if is_imported else len(session.messages),
        tools_tokens=head.tools_tokens,
        instructions_tokens=head.totals[0].guess_tokens - head.tools_tokens,
        account=account,
    )


def reason_for(new_epoch: Epoch, session: Session) -> EpochReason | None:
    """Why the session leaves its epoch for this one. None for its first."""
    if session.epoch is None:
        return "compaction" if _was_compacted(session) else None
    if session.epoch.model != new_epoch.model:
        return "model"
    return "prefix" if _may_be_the_same(session.epoch.account, new_epoch.account) else "account"


def _may_be_the_same(account: str, other: str) -> bool:
    return account == other or not (account and other)


def _was_compacted(session: Session) -> bool:
    return any(isinstance(record, Compaction) for record in session.log)
