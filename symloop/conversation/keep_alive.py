"""Keeping a conversation's cache entry alive while it waits for a tool or for a person."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from symloop.cache import Notice, WaitKind
from symloop.conversation.conversation import Conversation
from symloop.conversation.journal import writing
from symloop.conversation.live import live
from symloop.conversation.request import CallSpec
from symloop.errors import ErrorCause, ProviderError, SessionError
from symloop.metering import KeepAlive
from symloop.session import Session
from symloop.store import Store

_REFUSED = Notice("keep_alive_refused", "The provider refuses keep-alives, so only a longer TTL can bridge a wait.")


def keep_alive_during_tools(conversation: Conversation) -> KeepAlive:
    """Start refreshing the entry of a run whose tools are at work. The caller must stop it."""
    return KeepAlive(
        due_at=lambda: conversation.cache().refresh_at("tool"),
        refresh=lambda: _refresh(conversation, "tool"),
        clock=conversation.settings.clock,
        run_id=conversation.reporter.run_id,
    )


def keep_alive_until_next_run(conversation: Conversation, store: Store) -> None:
    """Start refreshing the entry of a run that has ended, if anyone keeps its session open."""
    session, settings = conversation.session, conversation.settings
    state, our_length = live(session), session.length

    async def refresh() -> bool:
        nonlocal our_length
        # The run has given up its lease, and a refresh adds a record, so it needs one of its own.
        async with writing(session, store, agent=settings.name, create=False, wait_s=0) as journal:
            if session.length != our_length:  # Another process has gone on with it, and keeps it alive itself.
                return False
            between_runs = copy.copy(conversation)
            between_runs.journal = journal
            refreshed = await _refresh(between_runs, "user")
            our_length = session.length
            return refreshed

    if state.times_kept_open:
        state.keep_alive = KeepAlive(
            due_at=lambda: conversation.cache().refresh_at("user"),
            refresh=refresh,
            clock=settings.clock,
            run_id=conversation.reporter.run_id,
        )


@asynccontextmanager
async def kept_open(session: Session, store: Store | None, *, agent: str) -> AsyncIterator[Session]:
    """While anyone keeps a session open, its cache may be kept alive between runs."""
    state = live(session)
    if store and session.stored and state.uid is None:
        with suppress(SessionError):  # It is new, or busy. Its next run will load it.
            async with writing(session, store, agent=agent, create=False, wait_s=0):
                pass
    state.times_kept_open += 1
    is_cancelled = True
    try:
        yield session
        is_cancelled = False
    finally:
        state.times_kept_open -= 1
        if not state.times_kept_open:
            await state.stop_keeping_alive(at_once=is_cancelled)


async def _refresh(conversation: Conversation, kind: WaitKind) -> bool:
    """Repeat the last request with no output, if that is still wanted, and say whether it was."""
    step, cache = conversation.session.last_step, conversation.cache()
    if step is None or kind not in cache.refreshable or not cache.wants_refresh(conversation.settings.clock.now()):
        return False
    if await conversation.policy_levels.forbid_keep_alive():
        return False
    await conversation.prepare()
    encoded, new_epoch = conversation.encoded(step.messages)
    if new_epoch or encoded.fingerprint(step.messages) != step.fingerprint:
        return False  # The run was resumed under other settings, so there is no entry of ours to keep.
    if encoded.wire.has_pending_provider_call(encoded.sent):
        return False  # The provider would run that tool again.
    # No retries or fallbacks: a retry would come too late, and another model has nothing to keep alive.
    while (output_tokens := encoded.wire.refresh_output_tokens) is not None:
        try:
            await conversation.attempt(CallSpec(purpose="refresh", messages=step.messages, keeps_room=True))
        except ProviderError as error:
            if error.cause is not ErrorCause.REQUEST:
                raise
            encoded.wire.refresh_was_refused(output_tokens)
        else:
            return True
    conversation.reporter.notice(_REFUSED)
    conversation.use_longest_ttl()  # This wait is outlasting the short one, and the run's next ones probably will.
    return False
