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
from symloop.runtime.suspects import Guess, Suspects
from symloop.session import Edited, Session, Step, VisibleMessages, Withdrawn

MAX_GUESSES = 16
"""How many edits are tried for one reply."""


class Recovery:
    """The search for an edit that gets one step's request accepted."""

    def __init__(self, run: Run) -> None:
        self.edits: tuple[Edited, ...] = ()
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
        session = self._run.session
        last = session.messages[-1]  # A resumed run can also begin with a prompt, which an outage left unanswered.
        has_new_prompt = last.role == "user" and not (self._run.steps or last.is_note or last.results)
        messages = reduce(VisibleMessages.edited, self.edits, session.messages)
        # A filter that has passed the history before most likely objects to the new prompt, unless this is a repeat.
        may_clear_all = not (has_new_prompt and session.last_step) or _was_last_prompt_rejected(session)
        return Suspects(messages, has_new_prompt=has_new_prompt).guesses(error, may_clear_all=may_clear_all)


def set_aside_refused(run: Run) -> None:
    """Before a new prompt: a model goes on refusing for as long as it sees what it refused."""
    session = run.session
    if session.last_step and session.last_step.stop is Stop.REFUSED:
        suspects = Suspects(session.messages, has_new_prompt=False)
        if guess := suspects.emptied(suspects.newest, DECLINED):
            run.conversation.edit(Edited("refused", guess))


def set_aside_refused_turn(run: Run) -> bool:
    """After a second refusal: if the first came after tool results, set aside all that had led to them as well."""
    messages = run.session.messages
    if messages[-1] is not run.prompt or not any(DECLINED in each.content for each in run.session.unanswered_results):
        return False
    suspects = Suspects(messages, has_new_prompt=True)
    earlier = reversed(range(suspects.newest.start))
    prompt = next((at for at in earlier if messages[at].role == "user" and not messages[at].results), 0)
    if guess := suspects.emptied(suspects.everything[prompt:], DECLINED):
        run.conversation.edit(Edited("refused", guess))
    return bool(guess)


def _was_last_prompt_rejected(session: Session) -> bool:
    since_last_call = takewhile(lambda record: not isinstance(record, Step), reversed(session.log))
    return any(isinstance(record, Withdrawn) for record in since_last_call)
