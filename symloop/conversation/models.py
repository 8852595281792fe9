"""Which model takes a conversation's next call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from symloop.errors import ErrorCause, ProviderError
from symloop.metering import load_corrections
from symloop.providers import Provider
from symloop.store import Store

_STATED_WINDOW = re.compile(
    r"(?:context[ _](?:length|window|size)|model[ _]len(?:gth)?)\D{0,24}(\d[\d,]{3,}\d|\d{4})", re.I
)
_BLAMES_OUTPUT_LIMIT = re.compile(r"max_\w*tokens.*\d{4}|\d{4}.*(output|completion) tokens", re.I)
_LEAST_OUTPUT_CAP = 1000


@dataclass(slots=True)
class ModelList:
    """A model and its fallbacks. A run that has moved on stays there, since going back would lose the cache again."""

    providers: Sequence[Provider]
    is_agents_own: bool = True
    """False for models that were chosen for some steps only."""
    stated_window: int | None = None
    """The window of the model in use as one of its errors gave it. A local model's is known in no other way."""
    is_window_tight: bool = False
    """A request has overflowed although we knew the window, so our count of its prompt was too low."""
    output_cap: int | None = None
    """The highest output limit to ask for, once the model has rejected a higher one without saying what fits."""
    _position: int = 0
    _has_corrections: bool = False

    @property
    def current(self) -> Provider:
        """The provider in use."""
        return self.providers[self._position]

    @property
    def is_first_choice(self) -> bool:
        """Whether this is the model for which the agent's cache settings were written."""
        return self.is_agents_own and not self._position

    @property
    def has_fallback(self) -> bool:
        """Whether another model follows the one in use."""
        return self._position + 1 < len(self.providers)

    @property
    def window(self) -> int | None:
        """The context window of the model in use, if it is known."""
        return self.stated_window or self.current.model.rules.context_window

    @property
    def repeats(self) -> int:
        """How often the list has named this model before, each time through another account."""
        return sum(earlier.model.name == self.current.model.name for earlier in self.providers[: self._position])

    async def prepare(self, store: Store, now: float) -> None:
        """Do whatever can be slow or fail before any money is held for the model in use."""
        if not self._has_corrections:
            await load_corrections(store, [(provider.account, provider.model) for provider in self.providers], now)
            self._has_corrections = True
        await self.current.prepare()

    def fail_over(self) -> bool:
        """Move to the next model, and say whether there was one."""
        if not self.has_fallback:
            return False
        self._position += 1
        self.stated_window, self.is_window_tight, self.output_cap = None, False, None
        return True

    def learn_room(self, error: ProviderError, *, output_limit: int, wanted: int, prompt_tokens: int) -> None:
        """Learn from a rejected request that had this `output_limit`. `wanted` is the agent's own limit."""
        if error.cause is ErrorCause.OVERFLOW:
            known, stated = self.window, _STATED_WINDOW.search(str(error))
            self.stated_window = int(stated[1].replace(",", "")) if stated else self.stated_window
            self.is_window_tight = self.window == known
            may_be_the_limit = self.window is None and output_limit > prompt_tokens // 4
        else:
            may_be_the_limit = error.cause is ErrorCause.REQUEST and bool(_BLAMES_OUTPUT_LIMIT.search(str(error)))
        if may_be_the_limit and output_limit > wanted:  # A summary asks for more than the agent does.
            self.output_cap = wanted
        elif may_be_the_limit and output_limit // 2 >= _LEAST_OUTPUT_CAP:
            self.output_cap = output_limit // 2
