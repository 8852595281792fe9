"""Listening to a reply while it arrives."""

from __future__ import annotations

import math
from collections.abc import Mapping

from symloop import events
from symloop.metering.clearance import Clearance
from symloop.metering.request import Terms
from symloop.models import Rules
from symloop.reporting import Reporter
from symloop.usage import Usage

# Tokens come in bursts, so the top speed says little about a very short time.
_BURST_TOKENS = 64


class ReplyProgress:
    """The `Progress` of a paid call. It passes on what the terms ask for, and notes how far the reply has come."""

    def __init__(self, clearance: Clearance, reporter: Reporter, terms: Terms) -> None:
        self.prompt_usage: Usage | None = None
        """What the provider said of the prompt as the reply began."""
        self._clearance = clearance
        self._reporter = reporter if terms.reports_text else None
        self._on_arguments = terms.on_arguments
        self._chars = 0

    def answered(self, headers: Mapping[str, str]) -> None:
        """An HTTP response has begun, whatever its status."""
        self._clearance.answered(headers)

    def began(self, prompt_usage: Usage | None = None) -> None:
        """The provider has read the prompt, so the requests that wait for its cache entry can go."""
        self.prompt_usage = prompt_usage or self.prompt_usage
        self._clearance.began()

    def text(self, delta: str) -> None:
        """More of the reply's text has arrived."""
        self._chars += len(delta)
        if self._reporter:
            self._reporter.emit(events.TextDelta, delta)

    def tool_arguments(self, number: int, name: str, delta: str) -> None:
        """More of a tool call's arguments have arrived."""
        self._chars += len(delta)
        if self._on_arguments:
            self._on_arguments(number, name, delta)

    def thinking(self, delta: str) -> None:
        """More of the model's reasoning has arrived."""
        self._chars += len(delta)
        if self._reporter:
            self._reporter.emit(events.ThinkingDelta, delta)

    def mute(self) -> None:
        """Send no more events, since the caller has gone."""
        self._reporter = self._on_arguments = None

    def most_output_tokens(self, elapsed_s: float, rules: Rules) -> int:
        """The most that the model can have written by now, hidden reasoning included."""
        return max(self._chars, math.ceil(elapsed_s * rules.top_output_tokens_per_s)) + _BURST_TOKENS
