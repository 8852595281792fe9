"""Keeping what strategies learn: at once for this process, and in the store for the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from symloop.cache import Learning, Observation, Policy, learn
from symloop.logs import log
from symloop.store import Store

MAX_UNSAVED_OBSERVATIONS = 256


class StoredLearning(Learning):
    """Learning from live calls. With a `store`, what `policy`'s strategy learns is also kept there, under `name`."""

    def __init__(self, learned: dict[str, Any], *, store: Store | None, name: str, policy: Policy) -> None:
        super().__init__(learned)
        self._store, self._key, self._policy = store, ("learned", name), policy
        self._unsaved: list[Observation] = []

    def observe(self, policy: Policy, observations: Sequence[Observation]) -> None:
        """Learn now, and keep the observations for the next `save`."""
        with _logging_errors(policy):
            super().observe(policy, observations)
        if self._store and policy.name == self._policy.name:
            self._unsaved += observations

    async def load(self) -> None:
        """Take over what other processes have learned."""
        if self._store:
            (stored,) = await self._store.get_documents(self._key)
            self.learned.update(stored or {})

    async def save(self) -> None:
        """Apply the observations to the stored state, so that processes add to each other's learning."""
        observations, self._unsaved = self._unsaved, []
        if self._store and observations:
            with _logging_errors(self._policy):
                await self._store.update_document(self._key, lambda stored: learn(self._policy, stored, observations))

    @property
    def is_due_for_saving(self) -> bool:
        """Whether so much is unsaved that it should not wait for the end of the run."""
        return len(self._unsaved) >= MAX_UNSAVED_OBSERVATIONS


@contextmanager
def _logging_errors(policy: Policy) -> Iterator[None]:
    """Failing to learn may cost money later. It must not cost an answer that is paid for."""
    try:
        yield
    except Exception as error:
        log("warning", "learning_failed", strategy=policy.name, error=type(error).__name__)
