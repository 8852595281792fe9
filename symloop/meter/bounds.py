"""The most that a client's request can count: its prompt, and its output."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from symloop.meter.body import Body
from symloop.meter.conversations import Answered
from symloop.meter.held import Held, Reference, history_id
from symloop.meter.items import Item
from symloop.meter.prompt import Prompt
from symloop.meter.sizes import window_of
from symloop.meter.targets import Target
from symloop.metering import PromptSize
from symloop.models import Rules

# For a request with no output limit, to a model whose own maximum is not known. Few servers refuse this much.
UNKNOWN_MODEL_OUTPUT_TOKENS = 8192
# With these the provider may leave a part of the prompt out, so one request's count says little of the next.
_EDITS_THE_PROMPT = ("context_management", "truncation", "compaction", "transforms")


class OutputLimit(NamedTuple):
    """The output that a request asks for, in all of its choices together."""

    most: int
    least: int
    is_ours: bool
    """Whether neither the request nor the model's rules give a limit, so that `most` holds only if it is sent."""


def output_limit(body: Body, target: Target) -> OutputLimit:
    """What the request can make the model write."""
    limits = [limit for limit in (body.output_limit, target.model.rules.max_output_tokens) if limit is not None]
    most = min(limits, default=UNKNOWN_MODEL_OUTPUT_TOKENS)
    return OutputLimit(most * body.choices, target.wire.min_output_tokens * body.choices, is_ours=not limits)


def prompt_size(
    body: Body, prompt: Prompt, *, sent: list[Item], last: Answered | None, held: Mapping[str, Held], target: Target
) -> PromptSize:
    """What the provider has reported of the prompt, and a bound on the rest. `sent` are the items in the body."""
    rules = target.model.rules
    is_edited = any(body.options.get(name) not in (None, "disabled") for name in _EDITS_THE_PROMPT)
    least = 1 if is_edited else max(1, sum([item.least_tokens for item in sent]))
    history = history_id(body)
    if last and last.usage and not (history or is_edited) and _goes_on_from(last, prompt):
        items = prompt.items[len(last.prompt.items) :]
        reported, bound = last.usage.input_tokens, max(0, body.options_bytes - last.options_bytes)
        if any(block.kind == "thinking" for item in items for block in item.blocks):
            bound += last.usage.output_tokens  # It comes back summarised or encrypted, and counts in full.
        # A new message can load any of these.
        items += [item for item in prompt.items[: len(last.prompt.items)] if item.has_deferred_tools]
    else:
        items, reported = sent, 0
        bound = rules.overhead_tokens + rules.tool_overhead_tokens + body.options_bytes
    references = [reference for item in items for reference in item.references]
    references += [Reference(history, adds_tokens=True)] if history else []
    held_tokens = _held_tokens(references, held, rules)
    is_loose = held_tokens >= window_of(rules) or any(item.has_document for item in items)
    bound += held_tokens + sum([item.bound_tokens for item in items])
    return PromptSize(reported, bound, has_document=is_loose, least=least)


def _goes_on_from(last: Answered, prompt: Prompt) -> bool:
    before, now = last.prompt.outline, prompt.outline
    return before.model is now.model and before.settings == now.settings and prompt.extends(last.prompt)


def _held_tokens(references: Iterable[Reference], held: Mapping[str, Held], rules: Rules) -> int:
    found = [held.get(reference.id) for reference in references if reference.adds_tokens]
    return sum([window_of(rules) if each is None or each.tokens is None else each.tokens for each in found])
