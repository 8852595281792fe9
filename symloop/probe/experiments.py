"""One experiment for each rule. Each starts its text with a random word, so it finds nothing that another cached."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from symloop.errors import ProviderError
from symloop.messages import Message, Text, ToolCall, ToolResult, ToolSpec
from symloop.probe.sender import Sender
from symloop.usage import Usage

USUAL_MINIMUMS = (256, 512, 1024, 2048, 4096, 8192)
MARGIN = 1.06
"""How far above and below a minimum the test prompts are, since their size can only be estimated."""
MAX_SIZES_TRIED = 14
MAX_LOOKBACK_TRIED = 64

_FILLER = "the old red boat is on the way to the far side of the bay and we can see it from here".split()  # noqa: SIM905


class Experiments:
    """Each method returns the value of a rule as the provider shows it. `min_tokens` must come first."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._rules = sender, sender.model.rules
        self._tokens_per_word = 1.0
        self._cacheable_tokens = 0

    async def min_tokens(self) -> int | None:
        """The shortest prefix that is cached, or None if none of any size tried is."""
        assumed = self._rules.min_tokens or 1024
        minimums = sorted({assumed, *USUAL_MINIMUMS}, key=lambda size: abs(math.log(size / assumed)))
        too_short, long_enough = 0, math.inf
        for _ in range(MAX_SIZES_TRIED):
            if (size := _next_size(minimums, too_short, long_enough)) is None:
                break
            prompt = [Message.user(self._new_text(size))]
            written = await self._sender.send(prompt)
            self._tokens_per_word = written.input_tokens / len(prompt[0].text.split())
            if (await self._sender.send(prompt)).cache_read_tokens:
                long_enough = min(long_enough, written.input_tokens)
            else:
                too_short = max(too_short, written.input_tokens)
        if long_enough == math.inf:
            return None
        self._cacheable_tokens = round(long_enough * 1.2)
        return next((size for size in minimums if too_short < size <= long_enough), int(long_enough))

    async def prewarm(self) -> bool:
        """Whether a request for no output is accepted, reads the entry, and really has no output."""
        prompt, written = await self._write_entry()
        try:
            refresh = await self._sender.send([prompt], has_output=False)
        except ProviderError as error:
            if error.blames_request:
                return False
            raise
        return _has_read(refresh, written) and not refresh.output_tokens

    async def lookback(self) -> int:
        """How many positions a marker checks, its own included."""
        prompt, written = await self._write_entry()
        found_at, missed_at = 0, MAX_LOOKBACK_TRIED
        # A miss costs a whole write, so the two distances that the rule predicts come first.
        predicted = [self._rules.lookback - 1, self._rules.lookback]
        while missed_at - found_at > 1:
            distance = next((one for one in predicted if found_at < one < missed_at), (found_at + missed_at) // 2)
            added = tuple(Text(f"{distance}.{number}") for number in range(distance))
            if _has_read(await self._sender.send([Message("user", prompt.blocks + added)]), written):
                found_at = distance
            else:
                missed_at = distance
        return missed_at

    async def merges_tool_runs(self, lookback: int) -> bool:
        """Whether an entry is still found behind more parallel calls and results than the lookback has positions."""
        tools = [ToolSpec("look", "Look at the bay.", {"type": "object", "properties": {}})]
        prompt, written = await self._write_entry(tools)
        calls = tuple(ToolCall(f"call_{number}", "look", "{}") for number in range(lookback // 2 + 1))
        results = tuple(ToolResult(call.id, (Text("Calm."),)) for call in calls)
        turn = [prompt, Message("assistant", calls), Message("user", results)]
        return _has_read(await self._sender.send(turn, tools=tools), written)

    async def long_ttl_reads_short_entry(self) -> bool:
        """Whether a marker with the longest TTL reads what one with the shortest wrote."""
        prompt, written = await self._write_entry()
        return _has_read(await self._sender.send([prompt], ttl=self._rules.ttls[-1]), written)

    async def _write_entry(self, tools: Sequence[ToolSpec] = ()) -> tuple[Message, Usage]:
        prompt = Message.user(self._new_text(self._cacheable_tokens))
        return prompt, await self._sender.send([prompt], tools=tools)

    def _new_text(self, tokens: float) -> str:
        words = (_FILLER[number % len(_FILLER)] for number in range(round(tokens / self._tokens_per_word) - 6))
        return f"{os.urandom(6).hex()} {' '.join(words)}. Reply with the word OK."


def _next_size(minimums: list[int], too_short: float, long_enough: float) -> float | None:
    """The size of prompt that says most about the minimum, or None once it is known closely enough."""
    beside_minimums = (size for minimum in minimums for size in (minimum * MARGIN, minimum / MARGIN))
    untried = (size for size in beside_minimums if too_short * MARGIN < size < long_enough / MARGIN)
    is_wide = too_short > 0 and too_short * 1.25 < long_enough < math.inf
    return next(untried, (too_short + long_enough) / 2 if is_wide else None)


def _has_read(usage: Usage, written: Usage) -> bool:
    """Providers count the same prefix a little differently from one request to the next."""
    return (usage.cache_read_tokens or 0) > written.input_tokens / 2
