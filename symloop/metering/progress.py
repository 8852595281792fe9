"""Listening to a reply while it arrives."""

from __future__ import annotations

from symloop import events
from symloop.metering.fan_out import Lead
from symloop.reporting import Reporter
from symloop.usage import Usage


class ReplyProgress:
    """The `Progress` of a paid call. With a `reporter`, the reply's text goes out as events."""

    def __init__(self, lead: Lead | None, reporter: Reporter | None) -> None:
        self.prompt_usage: Usage | None = None
        """What the provider said of the prompt as the reply began."""
        self._lead = lead
        self._reporter = reporter

    def began(self, prompt_usage: Usage | None = None) -> None:
        """The provider has read the prompt, so the requests that wait for its cache entry can go."""
        self.prompt_usage = prompt_usage or self.prompt_usage
        if self._lead:
            self._lead.end(wrote=True)

    def text(self, delta: str) -> None:
        """More of the reply's text has arrived."""
        if self._reporter:
            self._reporter.emit(events.TextDelta, delta)

    def tool_arguments(self, number: int, name: str, delta: str) -> None:
        """More of a tool call's arguments have arrived."""

    def thinking(self, delta: str) -> None:
        """More of the model's reasoning has arrived."""
        if self._reporter:
            self._reporter.emit(events.ThinkingDelta, delta)
