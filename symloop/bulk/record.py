"""What a named job keeps in the store, so that starting it again goes on where it was.

Each input has a stored session, named after the job and the input's content. So a run that has ended gives its result
again for nothing, one that was interrupted is resumed, and an input that has changed is simply a new one.
"""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from symloop.budget import Budget, job_budget
from symloop.config import Budgets, Parts, budgets_in
from symloop.conversation import Sessions
from symloop.errors import ConfigError, SessionError
from symloop.messages import Text, json_bytes
from symloop.results import Outcome
from symloop.runtime import CompiledAgent
from symloop.store import SessionKey, Store

_WAIT_FOR_EARLIER_START_S = 2


class JobRecord:
    """One job's part of the store."""

    def __init__(self, name: str, agent: CompiledAgent, user: str | None) -> None:
        if agent.store is None:
            raise ConfigError(f'job={name!r} must be kept somewhere. Set store="sqlite:///agent.db" or SYMLOOP_STORE.')
        self._name, self._user, self._agent = name, user, agent
        self._store: Store = agent.store
        self._key = ("user", user, "job", name) if user else ("job", name)
        self._is_task_saved = False
        self._repeats: sqlite3.Connection

    @property
    def receipts_key(self) -> tuple[str, ...]:
        """The keys of the receipts for this job's batches start with this."""
        return ("job", self._user or "", self._name)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Be the only process that runs this job."""
        try:
            lease = await self._store.open_session(
                SessionKey(self._user or "", f"job:{self._name}"),
                agent=self._agent.settings.name,
                create=True,
                wait_s=_WAIT_FOR_EARLIER_START_S,
            )
        except SessionError as error:
            raise SessionError(f"Job {self._name!r} is running already. Wait for it, or use another name.") from error
        try:
            await self._check_task()
            # A temporary file, since a count for each input would make memory grow with the job.
            with closing(sqlite3.connect("")) as self._repeats:
                self._repeats.execute("PRAGMA cache_size = -256")
                self._repeats.execute("CREATE TABLE seen (input TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")
                yield
        finally:
            await self._store.close_session(lease, drop_if_empty=True)

    async def budgets(self, given: Budgets) -> list[Budget]:
        """The given budgets, and one with their limits that counts what every start of the job has spent."""
        budgets = budgets_in(given)
        plain = [budget for budget in budgets if not (budget.name or budget.per or budget.period)]
        usd = min((budget.usd for budget in plain if budget.usd is not None), default=None)
        tokens = min((budget.tokens for budget in plain if budget.tokens is not None), default=None)
        key = (*self._key, "limit")
        if given is None:  # Forgetting the argument must not lift the cap.
            (saved,) = await self._store.get_documents(key)
            usd, tokens = (saved["usd"], saved["tokens"]) if saved else (None, None)
        else:
            limit = {"version": 1, "usd": None if usd is None else f"{usd:f}", "tokens": tokens}
            await self._store.update_document(key, lambda _: limit)
        return [job_budget("/".join(filter(None, (self._user, self._name))), usd, tokens), *budgets]

    def names_for(self, prompt: Parts) -> tuple[str, str]:
        """The ids of the next input's session and run, which are the same in every start of the job."""
        content = [
            block.text if isinstance(block, Text) else [block.media_type, hashlib.sha256(block.data).hexdigest()]
            for block in prompt.blocks
        ]
        digest = _digest(self._user, self._name, content)
        (times,) = self._repeats.execute(
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT (input) DO UPDATE SET times = times + 1 RETURNING times",
            [digest],
        ).fetchone()
        run_id = f"{digest}-{times}"  # Equal inputs each get a run of their own.
        return f"job:{self._name}:{run_id}", run_id

    async def forget(self, session_id: str) -> None:
        """Delete an input's session, so that the next start of the job takes it for a new one."""
        await Sessions(self._store).delete(session_id, user=self._user)

    async def save_task(self) -> None:
        """Note what the agent is asked to do. Call it once something has been paid for."""
        if not self._is_task_saved:
            self._is_task_saved = True
            await self._store.update_document(self._key, lambda _: {"version": 1, "task": self._task()})

    async def save_ending(self, session_id: str, outcome: Outcome) -> None:
        """Note that a run has ended at a limit of its own, so that starting the job again does not lift that."""
        await self._store.update_document(self._ending_key(session_id), lambda _: {"version": 1, "outcome": outcome})

    async def ending(self, session_id: str) -> Outcome | None:
        """What `save_ending` noted of this run, if anything."""
        (saved,) = await self._store.get_documents(self._ending_key(session_id))
        return Outcome(saved["outcome"]) if saved else None

    def _ending_key(self, session_id: str) -> tuple[str, ...]:
        return ("session", self._user or "", session_id, "job")

    def _task(self) -> dict[str, str]:
        agent, layers = self._agent, self._agent.instructions.fixed.blocks
        return {
            "model": _digest(agent.providers[0].model.id),
            "instructions": _digest([layer.text for layer in layers if isinstance(layer, Text)]),
            "output_type": _digest(agent.answer and agent.answer.spec.schema),
        }

    async def _check_task(self) -> None:
        (saved,) = await self._store.get_documents(self._key)
        self._is_task_saved = saved is not None
        if saved and (changed := [name for name, digest in self._task().items() if saved["task"][name] != digest]):
            raise ConfigError(
                f"The agent's {' and '.join(changed)} changed since job {self._name!r} began, so its results would "
                "not belong together. Change that back to go on, or start anew under another job name."
            )


def _digest(*values: object) -> str:
    return hashlib.sha256(json_bytes(values)).hexdigest()[:24]
