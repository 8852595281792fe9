"""Passing a conversation from one agent to another within a run.

The session's log names the agents through which the conversation has come. So later runs that are started on the first
of them go on with the last, under the budgets of all.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

from symloop import events
from symloop.config import name_of
from symloop.conversation import ModelList
from symloop.errors import ConfigError
from symloop.results import Outcome
from symloop.runtime.assembly import learning_for
from symloop.runtime.budgets import RunBudgets
from symloop.runtime.compiled import CompiledAgent
from symloop.runtime.run import Run
from symloop.session import RunBegan

Loop = Callable[[Run], Awaitable[Outcome]]


class _Agent(Protocol):
    compiled: CompiledAgent
    loop: Loop


class _Member(NamedTuple):
    compiled: CompiledAgent
    loop: Loop


class Team:
    """The agent that was called, and those to which the conversation has been handed since, in order."""

    def __init__(self, first: CompiledAgent, loop: Loop, *, earlier: RunBegan | None) -> None:
        self._members = [_Member(first, loop)]
        self._first_has_begun = False
        self._with_budgets = {first.settings.name}
        if earlier and first.settings.name in earlier.agents:
            self._follow(earlier.agents[earlier.agents.index(first.settings.name) :])

    @property
    def names(self) -> tuple[str, ...]:
        """Their names."""
        return tuple(member.compiled.settings.name for member in self._members)

    @property
    def loop(self) -> Loop:
        """The loop of the agent that has the conversation."""
        return self._members[-1].loop

    async def take_over(self, run: Run, names: tuple[str, ...]) -> None:
        """Make the run go on with the last of these agents, if it is not doing so already."""
        is_during_run, self._first_has_begun = self._first_has_begun, True
        if names == run.agents:
            return
        self._follow(names)
        for member in self._members:
            if member.compiled.settings.name not in self._with_budgets:
                self._with_budgets.add(member.compiled.settings.name)
                _add_budgets(run, member.compiled)
        giver, run.agents = run.settings.name, names
        await _go_on_with(run, self._members[-1].compiled)
        if is_during_run:
            run.reporter.emit(events.HandedOff, giver, run.settings.name)

    def _follow(self, names: Sequence[str]) -> None:
        """Find each agent among the `handoffs` of the one before, for as long as the code still has it."""
        del self._members[1:]
        for name in names[1:]:
            listed = [each for each in self._members[-1].compiled.settings.handoffs if name_of(each) == name]
            if not listed:
                break
            agent = cast(_Agent, listed[0])
            self._members.append(_Member(agent.compiled, agent.loop))


def _add_budgets(run: Run, agent: CompiledAgent) -> None:
    name, own_store = agent.settings.name, run.conversation.own_store
    if agent.store not in (None, own_store):
        raise ConfigError(
            f"{name} has another store than the agent that was called, so it cannot go on with this session. "
            "Give both the same store, or leave its store unset."
        )
    scope = run.scope._replace(agent=name if own_store else None)
    run.budgets = RunBudgets(scope, declared=agent.budgets, given=(), parent=run.budgets)
    run.budgets.check(run.payer.store, is_own_store=own_store is not None, now=run.settings.clock.now())
    run.payer.budgets = run.budgets.applying


async def _go_on_with(run: Run, agent: CompiledAgent) -> None:
    settings, earlier, store = agent.settings, run.conversation, run.payer.store
    policy = earlier.policy.for_child(agent.policy)
    await earlier.learning.save()
    run.conversation = replace(
        earlier,
        settings=settings,
        toolbox=await agent.instructions.toolbox_for(run.context(), await agent.toolbox(store)),
        models=ModelList(agent.providers),
        policy=policy,
        trim=agent.trim,
        learning=await learning_for(agent, earlier.own_store, policy),
        cache_namespaces=list(dict.fromkeys(filter(None, [settings.cache_namespace, *earlier.cache_namespaces]))),
    )
    run.agent, run.allowed_tools = agent, None
    run.payer.labels = run.payer.labels._replace(agent=settings.name)
