"""A job from its arguments to its last result: reading prompts as they are needed, and starting a run for each."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from symloop.bulk.activity import Activity, Place, cancel_all
from symloop.bulk.advisor import Advisor
from symloop.bulk.choice import Deadline
from symloop.bulk.dispatch import JobParts, RunDispatcher
from symloop.bulk.experience import Experience
from symloop.bulk.options import JobSettings, Prompts, check_prompts
from symloop.bulk.queues import Queues
from symloop.bulk.record import JobRecord
from symloop.config import UserPrompt, read_parts
from symloop.conversation.live import key_of
from symloop.conversation.memory import unload
from symloop.errors import ConfigError, SymloopError
from symloop.messages import Text
from symloop.results import Outcome, Result
from symloop.runtime import CompiledAgent, Start
from symloop.runtime.subagents import current_caller, own_store_for
from symloop.store import open_store

Output = TypeVar("Output")

MAX_WAITING_RUNS, MAX_WAITING_BYTES = 5000, 100_000_000
"""How many runs, with how large prompts in all, a job keeps in memory while they wait for batches."""

# A resumed run would get these limits afresh.
_ENDINGS_TO_KEEP = (Outcome.MAX_STEPS, Outcome.INVALID_OUTPUT, Outcome.TOOL_FAILED, Outcome.TRUNCATED)


class _Finished(NamedTuple):
    position: int
    result: Result[Any] | Exception
    prompt_bytes: int


class Job(Generic[Output]):
    """One call of `run_many`. `execute` carries out a single run. Bad arguments raise `ConfigError`."""

    def __init__(
        self,
        agent: CompiledAgent,
        execute: Callable[[Start], Awaitable[Result[Output]]],
        prompts: Prompts,
        options: Mapping[str, Any],
    ) -> None:
        check_prompts(prompts)
        self._agent, self._execute, self._prompts = agent, execute, prompts
        self._settings = settings = JobSettings.of(options)
        self._record = JobRecord(settings.name, agent, settings.start.user) if settings.name else None
        self._start = settings.start
        self._runs: set[asyncio.Task[None]] = set()
        self._finished: asyncio.Queue[_Finished | None] = asyncio.Queue()
        self._open_bytes = 0
        self._result_taken = asyncio.Event()
        self._parts: JobParts

    async def in_order(self) -> list[Result[Output] | Exception]:
        """Carry out the job, and give every result in its prompt's place."""
        async with aclosing(self.as_completed()) as finished:
            results = {position: result async for position, result in finished}
        return [results[position] for position in range(len(results))]

    async def as_completed(self) -> AsyncGenerator[tuple[int, Result[Output] | Exception]]:
        """Carry out the job, and yield each result with its prompt's position as it finishes."""
        async with AsyncExitStack() as stack:
            if self._record:
                await stack.enter_async_context(self._record.running())
                self._start = replace(self._start, budget=await self._record.budgets(self._start.budget))
            await self._open(stack)
            feeding = asyncio.create_task(self._feed())
            stack.push_async_callback(cancel_all, {feeding})
            while finished := await self._finished.get():
                self._parts.open_runs -= 1
                self._open_bytes -= finished.prompt_bytes
                self._result_taken.set()
                yield finished.position, finished.result
            await feeding  # If reading the prompts failed, that is raised only now that the begun runs have ended.
            await self._parts.queues.finish()

    async def _open(self, stack: AsyncExitStack) -> None:
        """Make the parts that the runs share, and see to it that they are stopped: the runs first, the timers last."""
        agent, settings, record, caller = self._agent, self._settings, self._record, current_caller()
        clock, parent = agent.settings.clock, caller.run if caller else None
        activity, experience = Activity(clock, settings.concurrency), Experience()
        deadline = Deadline(clock.now(), settings.max_wait_s or 0)
        advisor = Advisor(agent.providers, deadline, experience, activity)
        queues = Queues(
            store=own_store_for(agent, parent) or (parent.payer.store if parent else open_store("memory")),
            activity=activity,
            experience=experience,
            receipts_key=record.receipts_key if record else ("unnamed job", os.urandom(12).hex()),
            is_named=record is not None,
        )
        self._parts = JobParts(
            agent=agent,
            record=record,
            activity=activity,
            experience=experience,
            advisor=advisor,
            queues=queues,
            can_wait=bool(settings.max_wait_s),
        )
        timers: set[asyncio.Task[None]] = set()
        stack.push_async_callback(cancel_all, timers)
        stack.push_async_callback(queues.close, self._runs)
        if record:
            tiers = [tier for of_provider in advisor.tiers.values() for tier in of_provider]
            await queues.adopt(tiers, None if settings.max_wait_s is None else deadline.leave_queues_at)
        if self._parts.can_wait or not queues.all_claimed.is_set():
            at_rest = lambda: queues.submit_gathered() or advisor.wake_if_trials_ended()  # noqa: E731
            timers.add(asyncio.create_task(activity.keep_time(at_rest)))

    async def _feed(self) -> None:
        activity, position = self._parts.activity, 0
        activity.count_work(1)
        try:
            async for prompt in _one_by_one(self._prompts):
                await activity.places.acquire()
                self._begin_run(position, prompt)
                position += 1
                while self._is_full():
                    self._result_taken.clear()
                    await activity.resting(self._result_taken.wait())
            self._parts.queues.end_claims()
        finally:
            self._parts.queues.all_claimed.set()  # If reading failed, the next start may still claim the rest.
            activity.count_work(-1)
            self._end_when_runs_have()

    def _is_full(self) -> bool:
        parts, concurrency = self._parts, self._settings.concurrency
        if not parts.queues.all_claimed.is_set() and self._finished.empty():
            return False  # The open runs wait until the prompts of an earlier start's requests have been read.
        if parts.open_runs < concurrency:
            return False
        return not parts.can_wait or parts.open_runs >= MAX_WAITING_RUNS or self._open_bytes >= MAX_WAITING_BYTES

    def _end_when_runs_have(self) -> None:
        asyncio.gather(*self._runs, return_exceptions=True).add_done_callback(lambda _: self._finished.put_nowait(None))

    def _begin_run(self, position: int, prompt: UserPrompt) -> None:
        dispatcher = RunDispatcher(job=self._parts, place=Place(self._parts.activity))
        start = replace(self._start, prompt=prompt, dispatcher=dispatcher)
        self._parts.open_runs += 1
        try:
            parts = read_parts(prompt, "prompt")
            if not parts.blocks or parts.results:
                raise ConfigError("The prompt is empty, or holds a tool's result. Each must begin a conversation.")
        except ConfigError as error:
            dispatcher.end(None)
            self._finished.put_nowait(_Finished(position, error, 0))
            return
        if self._record:
            dispatcher.session_id, run_id = self._record.names_for(parts)
            dispatcher.adopted = self._parts.queues.claim(dispatcher.session_id)
            start = replace(start, session=dispatcher.session_id, run_id=run_id)
        size = sum(len(block.text if isinstance(block, Text) else block.data) for block in parts.blocks)
        self._open_bytes += size
        self._parts.activity.count_work(1)
        self._runs.add(task := asyncio.create_task(self._run(position, start, dispatcher, size)))
        task.add_done_callback(self._runs.discard)

    async def _run(self, position: int, start: Start, dispatcher: RunDispatcher, prompt_bytes: int) -> None:
        result: Result[Output] | Exception = SymloopError("The run was cancelled.")
        try:
            result = await (self._run_named(start, dispatcher) if self._record else self._execute(start))
        except Exception as error:
            result = error
        finally:
            dispatcher.end(result.outcome if isinstance(result, Result) else None)
            if self._agent.store and (session := getattr(result, "session", None)):
                # Kept loaded for a next turn that never comes, it would only push out sessions that will have one.
                unload(self._agent.store, key_of(session).__eq__)
            self._parts.activity.count_work(-1)
            self._finished.put_nowait(_Finished(position, result, prompt_bytes))

    async def _run_named(self, start: Start, dispatcher: RunDispatcher) -> Result[Output]:
        """Start or resume a run that an earlier start of the job may have begun, or ended."""
        assert self._record and dispatcher.session_id
        try:
            result = await self._execute(start)
        except SymloopError as error:
            if error.session and error.session.length and not error.session.messages:
                await self._record.forget(dispatcher.session_id)  # Its prompt was withdrawn, so it begins anew.
            raise
        if result.outcome is Outcome.BUDGET_EXHAUSTED and dispatcher.payer is None:
            # That was the closing answer of an earlier start. There may be more money now.
            result = await self._execute(replace(start, prompt=None, run_id=None))
        if dispatcher.earlier_ending:
            return replace(result, outcome=dispatcher.earlier_ending)
        if result.outcome in _ENDINGS_TO_KEEP:
            await self._record.save_ending(dispatcher.session_id, result.outcome)
        return result


async def _one_by_one(prompts: Prompts) -> AsyncIterator[UserPrompt]:
    if isinstance(prompts, AsyncIterable):
        async for prompt in prompts:
            yield prompt
    else:
        for prompt in prompts:
            yield prompt
