"""The provider's own arithmetic. It reads the price list, and shares no code with the client that it judges."""

from __future__ import annotations

import math
from typing import NamedTuple

from symloop.simulator.output import Output
from symloop.simulator.prefix_cache import Receipt
from symloop.simulator.prompt import Prompt

# What no response reports: five minutes of Claude's container, one of OpenAI's, a file search and a picture.
_PICO_BY_HOSTED_BLOCK = {
    "bash_code_execution_tool_result": 4_200_000_000,
    "code_interpreter_call": 30_000_000_000,
    "file_search_call": 2_500_000_000,
    "image_generation_call": 40_000_000_000,
}


class Charge(NamedTuple):
    """What one request costs, or the sum of many. Money is in picodollars."""

    input_pico: int = 0
    output_pico: int = 0
    tokens: int = 0

    @property
    def pico(self) -> int:
        """The charge for input and output together."""
        return self.input_pico + self.output_pico

    def replacing(self, old: Charge, new: Charge) -> Charge:
        """This total, with one of its charges exchanged for another."""
        return Charge(*(total - before + after for total, before, after in zip(self, old, new, strict=True)))


def web_searches(output: Output) -> int:
    """How many searches the provider ran for this reply."""
    kinds = [(block.get("type"), block.get("name")) for block in output.reply.blocks]
    return kinds.count(("server_tool_use", "web_search")) + kinds.count(("web_search_call", None))


def with_second_reading(receipt: Receipt, found_tokens: int) -> Receipt:
    """After a tool search the model is called again: on what is now cached, the rest, and the tools that it found."""
    cached = receipt.read + sum(receipt.written.values())
    return receipt._replace(read=receipt.read + cached, uncached=2 * receipt.uncached + found_tokens)


def charge_for(prompt: Prompt, receipt: Receipt, output: Output | None = None) -> Charge:
    """The charge for a request. Without `output`, for its prompt alone."""
    output_tokens, searches = (output.tokens, web_searches(output)) if output else (0, 0)
    tokens = receipt.tokens + output_tokens
    prices = prompt.model.prices
    if prices is None:
        return Charge(tokens=tokens)
    rates = next((tier for above, tier in reversed(prices.tiers) if prompt.tokens > above), prices.base)
    factor = math.prod(prices.surcharges.get(name, 1) for name in prompt.surcharges)
    input_pico = receipt.uncached * rates.input + receipt.read * rates.read
    input_pico += sum(written * rates.write.get(ttl, rates.input) for ttl, written in receipt.written.items())
    output_pico = math.ceil(output_tokens * rates.output * factor) + searches * prices.web_search
    for block in output.reply.blocks if output else ():
        output_pico += _PICO_BY_HOSTED_BLOCK.get(block.get("type", ""), 0)
    return Charge(math.ceil(input_pico * factor), output_pico, tokens)
