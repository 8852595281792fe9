"""Going on after a provider or a model has rejected something stored, which would otherwise fail every later request.

A rejected request costs nothing, so guesses at the cause are tried one by one. A guess joins the session's log only
with the reply that proves it right. If none helps, the session is as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import takewhile

from symloop.errors import ProviderError
from symloop.messages import Stop
from symloop.runtime.run import Run
from symloop.runtime.stand_ins import DECLINED
from symloop.runtime.suspects import Guess, Suspects, last_prompt
from symloop.session import Edited, Record, Session, Step, VisibleMessages, Withdrawn

REFUSED = "refused"
MAX_GUESSES = 24
"""How many edits are tried for one reply."""


class Recovery:
    """The search for an edit that gets one step's request accepted."""

    def __init__(self, run: Run, edits: tuple[Edited, ...] = ()) -> None:
        self.edits = edits
        """What the next request should try."""
        self._run = run
        self._earlier_edits: tuple[Edited, ...] = ()
        self._complaint: object = None
        self._guesses: Iterator[Guess] = iter(())
        self._tried: list[tuple[Edited, ...]] = []

    def guess_again(self, error: ProviderError) -> bool:
        """Choose the `edits` to try after this error. Returns False when there is nothing left to try."""
        if not error.blames_request or len(self._tried) >= MAX_GUESSES:
            return False
        rejected = error.rejected
        # Paths are left out of the comparison, since they move as blocks are set aside.
        complaint = (error.cause, rejected and rejected._replace(paths=()))
        if complaint != self._complaint:  # The last guess has cured one fault, and this is another.
            self._complaint, self._earlier_edits = complaint, self.edits
            self._guesses = self._guesses_for(error)
        for guess in filter(None, self._guesses):
            self.edits = (*self._earlier_edits, Edited(rejected.kind if rejected else error.cause.value, guess))
            if self.edits not in self._tried:
                self._tried.append(self.edits)
                return True
        return False

    def _guesses_for(self, error: ProviderError) -> Iterator[Guess]:
        session, step = self._run.session, self._run.session.last_step
        messages = reduce(VisibleMessages.edited, self.edits, session.messages)
        return Suspects(messages, task=_task_of(self._run)).guesses(
            error,
            is_repeat=any(isinstance(record, Withdrawn) for record in _since_last_answer(session)),
            has_passed_before=step is not None and step.model == self._run.conversation.model.name,
        )


def set_aside_what_was_refused(run: Run) -> None:
    """Call this before adding a prompt. If the last call was refused, what was new in it is set aside for good."""
    session, step = run.session, run.session.last_step
    if step and step.stop is Stop.REFUSED:
        suspects = Suspects(session.messages[: step.messages], task=None)
        if guess := suspects.emptied(suspects.newest, DECLINED):
            run.conversation.edit(Edited(REFUSED, guess))


def edits_against_repeated_refusals(run: Run) -> Iterator[tuple[Edited, ...]]:
    """When a new prompt is refused like the one before it, the cause may lie further back. These are the guesses."""
    earlier = sum(isinstance(record, Edited) and record.reason == REFUSED for record in _since_last_answer(run.session))
    guesses = Suspects(run.session.messages, task=_task_of(run)).after_refusals(earlier)
    return ((Edited(REFUSED, guess),) for guess in guesses if guess)


def _task_of(run: Run) -> int | None:
    """Where the prompt is that the run works on. A resumed run has none of its own, and takes the latest."""
    messages = run.session.messages
    return next((at for at, message in enumerate(messages) if message is run.prompt), last_prompt(messages))


def _since_last_answer(session: Session) -> Iterator[Record]:
    """The records after the last call that was answered and not refused, newest first."""
    return takewhile(lambda record: not isinstance(record, Step) or record.stop is Stop.REFUSED, reversed(session.log))
