"""The arguments of a job, checked."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from symloop.config import UserPrompt, budgets_in
from symloop.errors import ConfigError
from symloop.runtime import RunOptions, Start
from symloop.runtime.start import Deps

Prompts = Iterable[UserPrompt] | AsyncIterable[UserPrompt]
"""What `run_many` takes. A generator is read only as its prompts are needed."""

MAX_NAME_CHARS = 100


class JobOptions(RunOptions[Deps], total=False):
    """The keywords of `run_many`: those of a run, which apply to each run, and these. `budget` is for the whole job."""

    job: str | None
    """Names the job in the agent's store. Starting it again goes on where it was."""
    max_wait_s: float | None
    """How long the whole job may take. With time to spare, calls use the provider's slower and cheaper tiers."""
    concurrency: int
    """How many runs may be at work at once; 64 by default. Those that wait for a batch do not count."""


# These two are about one submission to one session. A job's name does their work.
_KEYWORDS = [name for name in JobOptions.__annotations__ if name not in ("idempotency_key", "keep_unsent")]


@dataclass(frozen=True, kw_only=True, slots=True)
class JobSettings:
    """A job's options, with the defaults filled in."""

    name: str | None
    max_wait_s: float | None
    concurrency: int
    start: Start
    """What every run starts with, apart from its prompt."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> JobSettings:
        """From a caller's keywords. Raises `ConfigError` for one that cannot work."""
        if unknown := options.keys() - set(_KEYWORDS):
            raise ConfigError(f"run_many takes {', '.join(_KEYWORDS)}, and not {min(unknown)}.")
        rest = dict(options)
        name, wait_s, concurrency = rest.pop("job", None), rest.pop("max_wait_s", None), rest.pop("concurrency", 64)
        is_name = isinstance(name, str) and name.strip() and len(name) <= MAX_NAME_CHARS and name.isprintable()
        if name is not None and not is_name:
            raise ConfigError(f"job={name!r:.80} cannot name a job. Use 1 to {MAX_NAME_CHARS} printable characters.")
        if wait_s is not None and (isinstance(wait_s, bool) or not (isinstance(wait_s, int | float) and wait_s >= 0)):
            raise ConfigError(f"max_wait_s={wait_s!r} must be a number of seconds, zero or more. A day is 86400.")
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError(f"concurrency={concurrency!r} must be a whole number above zero.")
        budgets_in(rest.get("budget"))
        return cls(name=name, max_wait_s=wait_s, concurrency=concurrency, start=Start.of(None, None, rest))


def check_prompts(prompts: object) -> None:
    """Raise `ConfigError` unless this is a series of prompts. Text can be iterated, but only letter by letter."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable | AsyncIterable):
        raise ConfigError(f"prompts is a {type(prompts).__name__}. Give a list or a generator, with one for each run.")
