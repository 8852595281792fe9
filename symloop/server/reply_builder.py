"""Turning the events of a run into the one reply that a client expects."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from symloop import events
from symloop.messages import Stop
from symloop.results import Outcome, Result
from symloop.server.client_request import ClientReply, output_text
from symloop.server.problems import Problem, budget_problem

OnText = Callable[[str], Awaitable[None]]


class ReplyBuilder:
    """Collects a run's events into one reply, with a paragraph for the text of each step.

    With `only_output`, the reply is the run's output alone, since any other text would spoil its JSON.
    """

    _result: Result

    def __init__(self, on_text: OnText | None, *, only_output: bool) -> None:
        self.has_run_tool = False
        self._on_text, self._only_output = on_text, only_output
        self._settled: list[str] = []
        self._provisional: list[str] = []

    async def add(self, event: events.Event) -> None:
        """Take in the run's next event."""
        match event:
            case events.TextDelta(text=text) if text and not self._only_output:
                await self._say(text)
            case events.CallFailed() | events.CallFinished(stop=Stop.INVALID) if self._provisional and self._on_text:
                # Neither protocol can take text back, and another attempt would say it twice.
                raise Problem(502, "The model's reply broke off.", retry=True)
            case events.CallFailed() | events.CallFinished(stop=Stop.INVALID | Stop.REFUSED):
                self._provisional = []
            case events.CallFinished():
                self._settled += self._provisional
                self._provisional = []
            case events.ToolStarted():
                self.has_run_tool = True
            case events.RunFinished():
                self._result = event.result

    async def finish(self, session_id: str | None) -> ClientReply:
        """The reply to a run that has ended, or the error that its outcome calls for."""
        result = self._result
        if result.outcome is Outcome.BUDGET_EXHAUSTED and result.output is None:
            raise budget_problem(result.budget_refusal)
        if result.outcome in (Outcome.INVALID_OUTPUT, Outcome.TOOL_FAILED, Outcome.UNKNOWN_STOP):
            raise Problem(502, f"The model gave no usable answer ({result.outcome}).")
        if not self._settled and (text := output_text(result.output)):
            await self._say(text)
        calls = result.session.open_calls if result.outcome is Outcome.AWAITING_TOOLS else []
        return ClientReply(
            text="".join(self._settled + self._provisional), calls=calls, result=result, session_id=session_id
        )

    async def _say(self, text: str) -> None:
        if self._settled and not self._provisional:
            text = "\n\n" + text
        self._provisional.append(text)
        if self._on_text:
            await self._on_text(text)
