"""Cache markers on a client's body: finding the client's own, and writing ours."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Raw

from symloop.cache import AUTOMATIC, Marker, Markers, Plan, ttl_seconds
from symloop.cache.markers import broken_rule
from symloop.meter.body import Body, with_marker, without_markers
from symloop.meter.prompt import Prompt
from symloop.meter.targets import Target


class MarkerUse(Enum):
    """What becomes of a request's markers."""

    UNTOUCHED = auto()
    ADDED = auto()
    """Ours go in the slots that the client's leave."""
    REPLACED = auto()


class OwnMarkers(NamedTuple):
    """The client's markers, as the planner takes them."""

    pinned: Markers = ()
    automatic: str | None = None
    are_understood: bool = True
    """If not, the request stays untouched, and `automatic` stands for all of them so that the hold covers them."""


def own_markers(body: Body, prompt: Prompt, *, can_be_placed: bool) -> OwnMarkers:
    """The markers that the client has set. Ours cannot be placed beside them in a history that we do not see."""
    rules, options = prompt.outline.model.rules, body.option("prompt_cache_options")
    if not rules.slots:
        return OwnMarkers()
    default_ttl = str(options.get("ttl") or rules.ttls[0])
    pinned = tuple(
        Marker(index, ttl or default_ttl)
        for number, item in enumerate(prompt.items)
        if item.is_marked
        for index, block in enumerate(item.blocks, prompt.starts[number])
        for ttl in block.marker_ttls
    )
    automatic = None
    if "cache_control" in body.options:
        automatic = str(body.option("cache_control").get("ttl") or rules.ttls[0])
    elif rules.implicit_writes and options.get("mode") != "explicit":
        # GPT's own marker is on by default. It stays for a client that counts on it, or where none of ours fits.
        is_wanted = pinned or options.keys() & {"mode", "ttl"} or not prompt.outline.markable
        automatic = default_ttl if is_wanted else None
    every = [*pinned, *([Marker(AUTOMATIC, automatic)] if automatic else ())]
    if can_be_placed and not broken_rule(every, prompt.outline):
        return OwnMarkers(pinned, automatic)
    ttls = [ttl if ttl in rules.ttls else rules.ttls[-1] for _, ttl in every]
    return OwnMarkers((), max(ttls, key=ttl_seconds, default=None), are_understood=False)


def with_markers(body: Body, prompt: Prompt, plan: Plan, target: Target, use: MarkerUse) -> dict[str, Any]:
    """The body's fields with the plan's markers. Those that need no change are the very same objects."""
    fields: dict[str, Any] = dict(body.fields)
    if use is MarkerUse.UNTOUCHED:
        return fields
    raws, edited = [*body.head.values(), *body.messages], set[int]()
    if use is MarkerUse.REPLACED:
        fields.pop("cache_control", None)
        edited = {number for number, item in enumerate(prompt.items) if item.is_marked}
        for number in edited:
            raws[number] = without_markers(raws[number])
    for index, ttl in plan.markers:
        number, block = prompt.find_block(index)
        if block.slot is not None and (use is MarkerUse.REPLACED or not block.marker_ttls):
            raws[number] = with_marker(
                raws[number],
                field=prompt.items[number].content_field,
                slot=block.slot,
                marker=target.marker(ttl or ""),
                text_type=body.api.text_type,
            )
            edited.add(number)
    _put_back(fields, body, raws, edited)
    _set_automatic(fields, body, plan, target, use)
    return fields


def _put_back(fields: dict[str, Any], body: Body, raws: list[Raw], edited: set[int]) -> None:
    fields.update({name: raws[number] for number, name in enumerate(body.head) if number in edited})
    if any(number >= len(body.head) for number in edited):
        fields[body.api.list_field] = raws[len(body.head) :]


def _set_automatic(fields: dict[str, Any], body: Body, plan: Plan, target: Target, use: MarkerUse) -> None:
    if not target.model.rules.implicit_writes:
        if plan.automatic and "cache_control" not in body.options.keys() & fields.keys():
            fields.update(target.marker(plan.automatic))
        return
    # GPT's own marker would write all that follows ours, so it is off unless the plan has it.
    own = body.option("prompt_cache_options")
    options = {name: value for name, value in own.items() if name != "ttl" or use is MarkerUse.ADDED}
    options |= {"mode": "implicit", "ttl": plan.automatic} if plan.automatic else {"mode": "explicit"}
    if options != own:
        fields["prompt_cache_options"] = options
