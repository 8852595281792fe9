"""What one run's calls are expected to read and write, and what the job learns from how they turn out."""

from __future__ import annotations

from symloop.bulk.choice import Call, OwnEntry, typical_rates
from symloop.bulk.experience import Experience, HitRate
from symloop.cache import Outline
from symloop.messages import Reply, Stop
from symloop.metering import MeteredRequest, PaidCall
from symloop.money import Amount
from symloop.usage import Usage

# Below this chance of a next step, a write is not expected to pay for its premium.
_WORTH_WRITING = 0.25
_GUESSED_OUTPUT_TOKENS = 1000
# Providers count the same prefix a little differently from one request to the next.
_COUNTS_AS_WHOLE = 0.95


class Forecast:
    """Follows one run from step to step. `answer_tool` is the name of the tool that only takes typed output."""

    def __init__(self, experience: Experience, request: MeteredRequest, answer_tool: str | None) -> None:
        outline = request.outline
        self._experience, self._answer_tool = experience, answer_tool
        self.has_tools = outline.tool_count > bool(answer_tool)
        self.is_resumed = any(block.kind != "user" for block in outline.blocks[outline.head_count :])
        self.step = int(self.is_resumed)
        self._shared_guess = _shared_guess(outline, experience)
        self._own: OwnEntry | None = None
        self._writes_messages = True

    @property
    def chance_of_next(self) -> float:
        """The chance that the run's next request is followed by another."""
        return self._experience.chance_of_next(self.step, has_tools=self.has_tools)

    def of(self, call: PaidCall) -> Call:
        """The call as its price depends on it, at this moment."""
        request, experience = call.request, self._experience
        is_cached = call.cache.policy.enabled or not request.model.rules.slots
        shared = round(self._shared_guess * experience.tokens_per_guess)
        if not (is_cached and experience.caches_shared_start) or shared < (request.model.rules.min_tokens or 0):
            shared = 0
        return Call(
            model=request.model,
            tokens=max(shared, round(request.outline.blocks[-1].end * experience.tokens_per_guess)),
            shared=shared,
            own=self._own,
            writes_all=is_cached and self._writes_messages and self.chance_of_next >= _WORTH_WRITING,
            chance_of_next=self.chance_of_next,
            now=call.payer.clock.now(),
        )

    def high_guess(self, request: MeteredRequest, max_steps: int) -> Amount:
        """What the whole run may cost, for when no run has ended yet."""
        tokens = request.outline.blocks[-1].end
        rates = typical_rates(request.model, tokens)
        pico = tokens * rates.write_at() + _GUESSED_OUTPUT_TOKENS * rates.output
        return Amount(pico * max_steps, (tokens + _GUESSED_OUTPUT_TOKENS) * max_steps)

    def count_hit(self, expected: Call, usage: Usage, *, readable: int, hit_rate: HitRate) -> None:
        """Compare what a call read with what was `readable`."""
        read = usage.cache_read_tokens or 0
        if readable > expected.shared:
            hit_rate.add(1 if read >= readable * _COUNTS_AS_WHOLE else read / readable)
        elif readable and not read and usage.cache_write_tokens == 0:
            self._experience.caches_shared_start = False  # It is shorter than it seemed.
        elif readable:
            hit_rate.add(bool(read))  # Its size is only a guess.

    def add_reply(self, call: PaidCall, expected: Call, reply: Reply, usage: Usage) -> None:
        """Move on to the next step."""
        experience, rules = self._experience, call.request.model.rules
        calls_tools = any(each.name != self._answer_tool for each in reply.message.calls)
        goes_on = calls_tools or reply.stop is Stop.PAUSED
        experience.add_reply(step=self.step, output_tokens=usage.output_tokens, goes_on=goes_on)
        if not usage.provider_tool_calls:
            experience.tokens_per_guess = usage.input_tokens / max(1, call.request.outline.blocks[-1].end)
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0) if rules.slots else usage.input_tokens
        is_long_enough = usage.input_tokens > 2 * (rules.min_tokens or 0)
        if expected.writes_all and is_long_enough and cached < usage.input_tokens * _COUNTS_AS_WHOLE:
            self._writes_messages = False  # As with the strategy `prefix`.
        ttl = next(reversed(list(usage.cache_write_by_ttl)), None) or next(iter(rules.ttls), None)
        self._own = OwnEntry(cached, ttl, sent_at=expected.now, answered_at=call.payer.clock.now())
        self.step += 1


def _shared_guess(outline: Outline, experience: Experience) -> int:
    """The size of the tools and instructions, or of a longer start that a recent run had too."""
    last = outline.head_count - 1
    for index, digest in outline.shareable(len(outline)).items():
        if experience.recent_starts.get(digest):
            last = max(last, index)
        experience.recent_starts[digest] = True
    return outline.blocks[last].end if last >= 0 else 0
