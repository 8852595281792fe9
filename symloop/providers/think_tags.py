"""Reasoning that a model writes into its text, between tags, when its server has no parser for it."""

from __future__ import annotations

import re
from dataclasses import replace

from symloop.messages import Reply, Stop, Text, Thinking
from symloop.providers.base import Progress
from symloop.usage import Usage

NOT_REPLAYED = "{}"
"""The native form of such reasoning. These models are trained on histories without it, so it is never sent back."""

_CLOSING_BY_OPENING = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
# Some chat templates put the opening tag in the prompt. A tag in the middle of a line may just be quoted.
_CLOSING_ALONE = re.compile(r"^</think>|</think>$", re.MULTILINE)


def split_thinking(text: str) -> tuple[str, str] | None:
    """The reasoning and the answer, or None if the text does not start with reasoning."""
    start = text.lstrip()
    if opening := _opening_of(start):
        thinking, _, answer = start.removeprefix(opening).partition(_CLOSING_BY_OPENING[opening])
        more, answer = (split_thinking(answer) if _opening_of(answer.lstrip()) else None) or ("", answer)
        return (thinking + more).strip(), answer.lstrip()
    if closing := _CLOSING_ALONE.search(text):
        before = text[: closing.start()]
        is_quoted = "<think>" in before or before.count("```") % 2 or (before[-1:] in (" ", "`") and before.strip())
        return None if is_quoted else (before.strip(), text[closing.end() :].lstrip())
    return None


def with_thinking_apart(reply: Reply) -> Reply:
    """The reply, with the reasoning at the start of its text as a block of its own."""
    blocks = reply.message.blocks
    index, first = next(((index, block) for index, block in enumerate(blocks) if isinstance(block, Text)), (0, None))
    if first is None or (parts := split_thinking(first.text)) is None:
        return reply
    thinking, answer = parts
    apart = [Thinking(thinking, NOT_REPLAYED)] * bool(thinking) + [Text(answer)] * bool(answer)
    message = replace(reply.message, blocks=(*blocks[:index], *apart, *blocks[index + 1 :]))
    # A model that forgets the closing tag has hidden its answer. It is asked again.
    has_no_answer = reply.stop is Stop.END and thinking and not (message.text or message.calls)
    return replace(reply, message=message, stop=Stop.INVALID if has_no_answer else reply.stop)


class ThinkTagFilter:
    """A `Progress` that reports tagged reasoning as thinking. A tag can be split over several deltas."""

    def __init__(self, inner: Progress) -> None:
        self._inner = inner
        self._waiting = ""
        """Text that may turn out to be a part of a tag."""
        self._closing: str | None = None
        self._stage = "start"

    def began(self, prompt_usage: Usage | None = None) -> None:
        self._inner.began(prompt_usage)

    def thinking(self, delta: str) -> None:
        self._inner.thinking(delta)

    def tool_arguments(self, number: int, name: str, delta: str) -> None:
        self._inner.tool_arguments(number, name, delta)

    def text(self, delta: str) -> None:
        self._waiting += delta
        stage = None
        while stage != self._stage:  # One delta can hold several tags.
            stage = self._stage
            if stage == "thinking":
                self._look_for_closing()
            elif stage in ("start", "closed"):
                self._look_for_opening()
        if self._stage == "answer":
            self.flush()

    def flush(self) -> None:
        """Pass on what is waiting, since no tag can follow."""
        if self._waiting:
            (self._inner.thinking if self._stage == "thinking" else self._inner.text)(self._waiting)
        self._waiting = ""

    def _look_for_opening(self) -> None:
        start = self._waiting.lstrip()
        if self._stage == "closed":
            self._waiting = start
        if opening := _opening_of(start):
            self._stage, self._closing = "thinking", _CLOSING_BY_OPENING[opening]
            self._waiting = start.removeprefix(opening)
        elif not any(tag.startswith(start) for tag in _CLOSING_BY_OPENING):
            self._stage = "answer"

    def _look_for_closing(self) -> None:
        assert self._closing is not None
        thinking, closed, rest = self._waiting.partition(self._closing)
        if closed:
            self._stage = "closed"
        else:
            thinking, rest = thinking[: -len(self._closing)], thinking[-len(self._closing) :]
        self._waiting = rest
        if thinking:
            self._inner.thinking(thinking)


def _opening_of(text: str) -> str | None:
    return next((tag for tag in _CLOSING_BY_OPENING if text.startswith(tag)), None)
