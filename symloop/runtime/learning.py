"""Keeping what strategies learn: at once for this process, and in the store for the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from symloop.cache import Policy, learn
from symloop.logs import log
from symloop.runtime.run import Run

MAX_UNSTORED_OBSERVATIONS = 256


async def load(run: Run) -> None:
    if run.has_own_store:
        (stored,) = await run.store.get_documents(("learned", run.settings.name))
        run.compiled.learned.update(stored or {})


async def observe(run: Run, policy: Policy) -> None:
    observations = run.journal.planner.take_observations()
    if observations and hasattr(policy.strategy, "learn"):
        with _surviving(policy):
            run.compiled.learned.update(learn(policy, run.compiled.learned, observations))
        if run.has_own_store and policy.name == run.policy.name:
            run.observations += observations
            if len(run.observations) >= MAX_UNSTORED_OBSERVATIONS:
                await save(run)


async def save(run: Run) -> None:
    """Fold our observations into the stored state, so that processes add to each other's learning."""
    observations, run.observations = run.observations, []
    if observations:
        key = ("learned", run.settings.name)
        with _surviving(run.policy):
            await run.store.update_document(key, lambda stored: learn(run.policy, stored, observations))


@contextmanager
def _surviving(policy: Policy) -> Iterator[None]:
    """A lesson that is lost may cost money later. It must not cost an answer that is paid for."""
    try:
        yield
    except Exception as error:
        log("warning", "learning_failed", strategy=policy.name, error=type(error).__name__)
