"""Checking a strategy's markers, fitting them beside the caller's own, and saying what they cannot do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from symloop.cache.layout import Layout
from symloop.cache.markers import AUTOMATIC, Marker, Notice, broken_rule, fit_beside, in_order
from symloop.cache.outline import Outline
from symloop.cache.policy import Policy
from symloop.errors import PlacementError
from symloop.models import ttl_seconds

# Until a size has been reported, an estimate can be this many times too small.
_ESTIMATE_ERROR = 2


class IllegalPlacement(PlacementError):
    """A strategy's markers break a rule. Its arguments are the strategy's name and the rule."""

    def __str__(self) -> str:
        name, rule = self.args
        return f"The strategy {name!r} made an illegal placement: {rule}. check_strategy finds the smallest case."


def callers_markers(outline: Outline, pinned: Sequence[Marker], automatic: str | None) -> list[Marker]:
    """The markers that the caller put in the request, in order. Raises if they break a rule."""
    default = next(iter(outline.model.rules.ttls), None)
    markers = in_order([Marker(index, ttl or default) for index, ttl in pinned])
    if automatic:
        markers.append(Marker(AUTOMATIC, automatic))
    if rule := broken_rule(markers, outline):
        raise PlacementError(f"The caller's own cache markers are illegal: {rule}. Change or remove them.")
    return markers


def check_placement(chosen: object, outline: Outline, policy: Policy, slots: int) -> list[Marker]:
    """A strategy's markers, in order and with their TTLs filled in. Raises if they break a rule."""
    rule: str | None
    if not isinstance(chosen, tuple | list) or not all(type(m) is Marker and type(m.index) is int for m in chosen):
        rule = f"place() must return a tuple of Marker(index), not {chosen!r}"
    elif len(chosen) > slots:
        rule = f"{len(chosen)} markers are too many for layout.slots, which is {slots}"
    else:
        default = policy.ttl or next(iter(outline.model.rules.ttls), None)
        for_tools = policy.tools_ttl or default
        markers = [
            Marker(index, ttl or (for_tools if 0 <= index < outline.tool_count else default))
            for index, ttl in in_order(chosen)
        ]
        if not (rule := broken_rule(markers, outline)):
            return markers
    raise IllegalPlacement(policy.name, rule)


def join_markers(pinned: list[Marker], ours: list[Marker], outline: Outline, notices: list[Notice]) -> list[Marker]:
    """The caller's markers and ours, in order. Adds to `notices` if ours had to take a shorter TTL."""
    fitted = fit_beside(pinned, ours, outline)
    asked = dict(ours)
    if any(ttl_seconds(ttl) < ttl_seconds(asked[index]) for index, ttl in fitted):
        notices.append(
            Notice("ttl_shortened", "A marker cannot outlive the caller's own earlier one, so it takes its TTL.")
        )
    return in_order([*pinned, *fitted])


def limit_notices(layout: Layout, outline: Outline, policy: Policy) -> list[Notice]:
    """What keeps this request from being cached as asked."""
    model, minimum = outline.model, layout.rules.min_tokens
    if not policy.enabled or not model.rules.slots:
        return []
    notices = []
    if not layout.slots:
        notices.append(Notice("no_slots", f"The caller's own markers fill all {model.rules.slots} slots."))
    elif (own := getattr(policy.strategy, "notice", None)) and (notice := own(layout)):
        notices.append(notice)
    if minimum is None:
        message = (
            f"The shortest prefix that {model.name} caches is not known. Give it with register_model(min_tokens=)."
        )
        notices.append(Notice("unknown_model", message))
    elif len(outline) and not layout.reaches_minimum(len(outline) - 1):
        message = f"The prompt is about {layout.tokens(-1):,} tokens, and {model.name} caches none under {minimum:,}."
        notices.append(Notice("under_minimum", message))
    return notices


def cold_prefixes(layout: Layout, outline: Outline, markers: Sequence[Marker]) -> dict[Hashable, int]:
    """The marked prefixes that may be cacheable, with their TTLs in seconds, unless the conversation has an entry."""
    if layout.entries:
        return {}
    minimum, settings = layout.rules.min_tokens or 0, frozenset(outline.settings.items())
    return {
        (outline.model.name, settings, outline.prefix_digest(index)): ttl_seconds(ttl)
        for index, ttl in markers
        if layout.tokens(index) * _ESTIMATE_ERROR >= minimum
    }
