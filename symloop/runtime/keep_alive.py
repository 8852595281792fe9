"""Refreshing a conversation's cache entry while it waits. Whether that pays is the strategy's decision."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace

from symloop.budget import Exhausted
from symloop.cache import WaitKind
from symloop.clock import Timer
from symloop.logs import log
from symloop.preferences import Preferences
from symloop.runtime.drafts import Order, current_prompt, policy_for, refreshable_waits
from symloop.runtime.journal import writing
from symloop.runtime.paid_call import paid_call
from symloop.runtime.run import Run


class KeepAlive:
    """Starts on construction. Between refreshes it is only a timer, which keeps no process alive."""

    def __init__(self, run: Run, kind: WaitKind) -> None:
        self._run, self._kind = run, kind
        self._length = run.session.length
        self._timer: Timer | None = None
        self._task: asyncio.Task[object] | None = None
        self._is_stopped = False
        self._schedule()

    async def stop(self, *, at_once: bool = False) -> None:
        """A refresh that is on its way is paid for, so it may finish, unless the run is being cancelled."""
        self._is_stopped = True
        if self._timer:
            self._timer.cancel()
        if (task := self._task) and task.get_loop() is asyncio.get_running_loop():
            try:
                if not at_once:
                    await asyncio.wait([task])
            finally:
                if task.cancel():
                    await asyncio.wait([task])

    def _schedule(self) -> None:
        due, clock = self._run.journal.planner.refresh_at(), self._run.settings.clock
        if due is not None and not self._is_stopped:
            self._timer = clock.call_later(max(0, due - clock.now()), self._when_due)

    async def _when_due(self) -> None:
        if self._is_stopped:
            return
        self._task = asyncio.current_task()
        try:
            with suppress(Exhausted):
                if await (self._refresh(self._run) if self._kind == "tool" else self._refresh_between_runs()):
                    self._schedule()
        except Exception as error:  # The cache will expire, which costs money and breaks nothing.
            log("info", "refresh_failed", run_id=self._run.id, error=type(error).__name__)
        finally:
            self._task = None

    async def _refresh_between_runs(self) -> bool:
        run = self._run
        async with writing(run.session, run.store, agent=run.settings.name, create=False, wait_s=0) as journal:
            # If another process has gone on with the session, keeping it warm is now that one's job.
            is_ours = run.session.length == self._length
            refreshed = is_ours and await self._refresh(replace(run, journal=journal))
            self._length = run.session.length
            return refreshed

    async def _refresh(self, run: Run) -> bool:
        provider, step = run.providers[0], run.session.last_step
        if step is None or self._kind not in refreshable_waits(run, run.toolbox.head(provider).wire):
            return False
        policy, _ = policy_for(run, provider)
        now, learned = run.settings.clock.now(), run.compiled.learned
        if not run.journal.planner.wants_refresh(policy, now=now, learned=learned) or await _was_turned_off(run):
            return False
        # After a resume under other settings there is no entry of ours to keep.
        prompt, new_epoch = current_prompt(run)
        prompt.follow(run.session.messages, step.messages)
        if new_epoch or prompt.fingerprint(step.messages) != step.fingerprint:
            return False
        await paid_call(run, Order("refresh", step.messages, keeps_room=True))
        return True


async def _was_turned_off(run: Run) -> bool:
    root = run.lineage()[-1]
    if not root.has_own_store:
        return False
    policy = await Preferences(root.store).resolve(
        agent=root.compiled.policy, request=root.requested_policy, user=root.session.user, session=root.session.id
    )
    return not policy.enabled or policy.keep_alive is False
