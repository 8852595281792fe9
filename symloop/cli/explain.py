"""`symloop explain`."""

from __future__ import annotations

from typing import Any

from symloop.cache import Miss
from symloop.cli.common import JsonOption, SessionArgument, StoreOption, UserOption, blocking, existing_store
from symloop.cli.terminal import count, dollars, moment, plural, print_json, print_table, say
from symloop.conversation import Sessions
from symloop.money import to_usd
from symloop.session import Session, Step
from symloop.usage import Usage


@blocking
async def explain(
    session: SessionArgument, user: UserOption = None, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """Show what each call cost, and why any missed the cache."""
    found = await Sessions(await existing_store(store)).get(session, user=user)
    steps = list(enumerate(found.steps, 1))
    misses = {number: Miss.from_json(step.miss) for number, step in steps if step.miss}
    if as_json:
        described = [_step_json(number, step, misses.get(number)) for number, step in steps]
        print_json({"session": found.id, "user": found.user, "cost_usd": found.cost, "steps": described})
        return
    print_table(
        (">step", "started", "purpose", ">read", ">written", ">uncached", ">output", ">cost"),
        ((str(number), moment(step.started_at), step.purpose, *_figures(step)) for number, step in steps),
    )
    say()
    for number, miss in misses.items():
        say(f"Step {number} missed, {miss}", "yellow")
    say(_summary(found, list(misses.values())))


def miss_json(miss: Miss) -> dict[str, Any]:
    """A miss as commands print it with --json."""
    return {"cause": miss.cause, "detail": miss.detail, "tokens": miss.tokens, "cost_usd": miss.cost}


def _step_json(number: int, step: Step, miss: Miss | None) -> dict[str, Any]:
    return {
        "step": number,
        "started_at": moment(step.started_at),
        "purpose": step.purpose,
        "model": step.model,
        "markers": step.markers,
        "usage": step.usage and step.usage.counts(),
        "cost_usd": step.usage and to_usd(step.pico),
        "miss": miss and miss_json(miss),
    }


def _figures(step: Step) -> list[str]:
    if (usage := step.usage) is None:
        return ["?", "?", "?", "?", "uncertain"]
    tokens = usage.cache_read_tokens, usage.cache_write_tokens, usage.uncached_tokens, usage.output_tokens
    return [*map(count, tokens), dollars(to_usd(step.pico))]


def _summary(session: Session, misses: list[Miss]) -> str:
    usage = sum((step.usage for step in session.steps if step.usage), Usage())
    summary = f"{plural(len(session.steps), 'call')}, {dollars(session.cost)}."
    if usage.input_tokens and usage.cache_read_tokens is not None:
        summary += f" {usage.cache_read_tokens / usage.input_tokens:.0%} of the input was read from the cache."
    if not misses:
        return f"{summary} No misses."
    picos = [miss.pico for miss in misses if miss.pico is not None]
    price = dollars(to_usd(sum(picos) if len(picos) == len(misses) else None))
    return f"{summary} {plural(len(misses), 'miss')}: {price}."
