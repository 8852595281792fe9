"""One session at the command line: its turns, its approvals, and how to come back to it.

Runs go on the library's background loop and questions are asked on the main thread. So keep-alives are sent while
a person types, and Ctrl-C reaches whichever of the two is waiting.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping
from contextlib import aclosing, redirect_stdout
from typing import Any

from symloop import events
from symloop.agent import Agent
from symloop.budget import Budget
from symloop.cache import CachePolicy
from symloop.cli.common import ExitCode, default_store, load_agent, settle_stopped_calls
from symloop.cli.explain import miss_json
from symloop.cli.terminal import ask, drop_typed_ahead, note, plural, print_error, print_json
from symloop.cli.view import SpendCounter, View, approval_json, jsonable, show_in_full
from symloop.config import UserPrompt
from symloop.errors import SymloopError
from symloop.results import Outcome, Result
from symloop.runtime import Decisions, run_blocking
from symloop.session import Approval, Session

_ENDINGS = {
    Outcome.DONE: "Done",
    Outcome.BUDGET_EXHAUSTED: "The budget is spent",
    Outcome.MAX_STEPS: "Stopped at the agent's limit of steps",
    Outcome.TRUNCATED: "The answer was cut off",
    Outcome.REFUSED: "The model refused",
    Outcome.AWAITING_APPROVAL: "Waiting for approval",
    Outcome.AWAITING_TOOLS: "Waiting for a tool that only the agent's caller can run",
    Outcome.INVALID_OUTPUT: "The model gave no valid answer",
    Outcome.TOOL_FAILED: "A tool kept failing",
    Outcome.UNKNOWN_STOP: "The model stopped for an unknown reason",
}


class TerminalSession:
    """The turns of one `symloop run` or `symloop chat`."""

    def __init__(
        self,
        target: str | None,
        *,
        session: str | None,
        user: str | None,
        budget: Budget | None,
        cache: str | None,
        model: str | None,
        store: str | None,
        as_json: bool,
    ) -> None:
        agent = load_agent(target) if target else Agent(name="chat")
        self.spend = SpendCounter()
        self.store = default_store(store, agent)
        self.agent = agent.replace(
            model=agent.model if model is None else model,
            store=self.store,
            subscribers=[*agent.subscribers, self.spend],
        )
        self.session: Session | str | None = session
        self.user = user
        self.has_begun = False
        self.can_ask = sys.stdin.isatty() and sys.stderr.isatty()
        self._budget = budget
        self._cache = CachePolicy.of(cache)
        self._as_json = as_json
        self._view = View(self.spend, streams=not as_json)
        self._results: list[Result] = []
        # A PostgreSQL URL may hold a password, so the reader fills it in.
        shown_store = store if store is None or store.startswith("sqlite:") else "URL"
        given = {"--user": user, "--model": model, "--cache": cache, "--store": shown_store}
        self._target = [target] if target else []
        self._options = [word for option, value in given.items() if value for word in (option, value)]

    def turn(self, prompt: UserPrompt | None, decisions: Decisions | None = None, *, is_last: bool = False) -> ExitCode:
        """Run until the agent has answered or cannot go on, and say how it ended."""
        self._results, spent, uncertain = [], self.spend.spent, self.spend.uncertain
        try:
            result = self._run(prompt, decisions)
            while self.can_ask and result.approvals and (decisions := _ask_about(result.approvals)):
                result = self._run(None, decisions)
            code, ending = ExitCode[result.outcome.name], self._finish(result)
        except KeyboardInterrupt as interrupt:
            self._view.end_line()
            if is_last:
                settle_stopped_calls()
            note(f"Interrupted. Spent {self.spend}.", "yellow")
            code, ending = ExitCode.of(interrupt), {"outcome": "interrupted", "output": None}
        except SymloopError as error:
            print_error(error)
            code, ending = ExitCode.of(error), {"outcome": "error", "output": None, "error": str(error)}
        if self._as_json:
            cost = {
                "cost_usd": self.spend.spent.plus(spent, -1).usd,
                "uncertain_usd": self.spend.uncertain.plus(uncertain, -1).usd,
            }
            print_json(ending | {"session": self.session and str(self.session), "user": self.user} | cost)
        return code

    def suggest(self, lead: str, command: str, *extra: str) -> None:
        """Show a command that goes on with this session, if there is one to go on with."""
        if self.has_begun and self.store.durable:
            words = ["symloop", command, *self._target, "--session", str(self.session), *self._options, *extra]
            note(f"{lead}: {shlex.join(words)}")

    def suggest_decisions(self) -> None:
        for lead, option in (("To say yes", "--approve"), ("To say no", "--deny")):
            self.suggest(lead, "run", *(word for each in self._results[-1].approvals for word in (option, each.id)))

    def _run(self, prompt: UserPrompt | None, decisions: Decisions | None) -> Result:
        async def watch() -> None:
            stream = self.agent.stream(
                prompt,
                session=self.session,
                approvals=decisions,
                user=self.user,
                cache=self._cache,
                budget=self._budget,
            )
            async with aclosing(stream):
                async for event in stream:
                    if isinstance(event, events.RunStarted):
                        self.session, self.has_begun = self.session or event.session_id, True
                    elif isinstance(event, events.RunFinished):
                        self.session = event.result.session
                        self._results.append(event.result)
                    self._view.show(event)

        with redirect_stdout(sys.stderr):  # What tools print is no part of the answer.
            run_blocking(watch())
        return self._results[-1]

    def _finish(self, result: Result) -> dict[str, Any]:
        if not self._as_json:
            self._view.answer(result.output)
        if not self.can_ask:
            for approval in result.approvals:
                show_in_full(approval.call)
        steps = sum(each.steps for each in self._results)
        style = "dim" if result.outcome is Outcome.DONE else "yellow"
        note(f"{_ENDINGS[result.outcome]} after {plural(steps, 'step')}. Spent {self.spend}.", style)
        if result.budget_refusal:
            note(str(result.budget_refusal), "yellow")
        return {
            "outcome": result.outcome,
            "output": jsonable(result.output),
            "steps": steps,
            "usage": sum((each.usage for each in self._results[:-1]), result.usage).counts(),
            "misses": [miss_json(miss) for each in self._results for miss in each.misses],
            "approvals": list(map(approval_json, result.approvals)),
        }


def _ask_about(approvals: tuple[Approval, ...]) -> Mapping[str, bool | str]:
    """A decision on each call, or on none if the person leaves."""
    decisions: dict[str, bool | str] = {}
    for approval in approvals:
        drop_typed_ahead()  # A yes counts only if it was typed after the question was shown.
        show_in_full(approval.call)
        try:
            answer = ask("Run it? [y/N, or say why not] ").strip()
        except EOFError:
            note()
            return {}
        except KeyboardInterrupt:
            note()
            raise
        decisions[approval.id] = {"y": True, "yes": True, "n": False, "no": False}.get(answer.lower(), answer)
    return decisions
