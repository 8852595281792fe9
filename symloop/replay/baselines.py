"""What other frameworks do about waits and long histories, for replay to bill beside our own ways."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from symloop.cache import Clearable, History, Layout, Markers, Rules, TrimPolicy, Wait, find_strategy


@dataclass(frozen=True, slots=True)
class Timer:
    """The default strategy's markers at the shortest TTL, refreshed for a fixed time."""

    user_s: float = 20 * 60
    tool_s: float = 90 * 60

    def place(self, layout: Layout, held: Markers) -> Markers:
        """As the default strategy does when it is given a TTL, so that only the timing differs."""
        return find_strategy("adaptive").place(replace(layout, ttl=layout.rules.ttls[0]), held) if layout.slots else ()

    def refresh(self, wait: Wait) -> bool:
        """Until the time is up."""
        return wait.idle_s < (self.user_s if wait.kind == "user" else self.tool_s)

    def supports(self, rules: Rules) -> bool:
        """Where the provider manages the cache it places no markers, and so does nothing."""
        return True


class MaskAtEveryStep:
    """Observation masking: a result is cleared as soon as it is ten turns old."""

    def clear(self, history: History) -> list[Clearable]:
        """Whatever that does to the cache."""
        return [each for each in history.clearable if each.kind == "tool_result" and each.age >= 10]


class ClearAbove100k:
    """LangChain's defaults for context editing: above 100,000 tokens, all but the last three turns' results go."""

    def clear(self, history: History) -> list[Clearable]:
        """It measures the history before any clearing, so once it has begun it goes on at every step."""
        if history.tokens <= 100_000 and not history.cleared_turns:
            return []
        return [each for each in history.clearable if each.kind == "tool_result" and each.age >= 3]


class Setting(NamedTuple):
    """What one row of a replay is billed under: an agent's `cache=` and `trim=`."""

    cache: Any
    trim: TrimPolicy | None = None
    marks_cleared_part: bool = True
    """Whether a marker stays at the end of what was cleared. Other frameworks keep none there."""


# The two ways of trimming get the default strategy's markers and keep-alives, so that caching is not what differs.
BASELINES = {
    "timer": Setting(Timer()),
    "masking": Setting(True, MaskAtEveryStep(), marks_cleared_part=False),
    "clear-at-100k": Setting(True, ClearAbove100k(), marks_cleared_part=False),
}
