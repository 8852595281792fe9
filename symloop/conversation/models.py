"""Which model takes a conversation's next call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from symloop.errors import ErrorCause, ProviderError
from symloop.metering import load_corrections
from symloop.providers import Provider
from symloop.store import Store

_STATED_WINDOW = re.compile(r"(?:context[ _](?:length|window|size)|model[ _]len(?:gth)?)\D{0,24}(\d{4,})", re.I)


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
        self._position, self.stated_window, self.is_window_tight = self._position + 1, None, False
        return True

    def note_overflow(self, error: ProviderError) -> None:
        """Learn from a request that did not fit the window."""
        known, stated = self.window, _STATED_WINDOW.search(str(error))
        self.stated_window = int(stated[1]) if stated else self.stated_window
        self.is_window_tight = self.window == known


def another_model_may_help(error: ProviderError) -> bool:
    """Whether to fail over. Filters differ between providers, but a safety stop must end the run."""
    is_filtered = error.rejected is not None and error.rejected.kind == "filtered"
    return is_filtered or not (error.blames_request or error.cause is ErrorCause.SAFETY)
