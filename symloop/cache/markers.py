"""Cache markers, and the rules that a provider sets for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from symloop.cache.outline import Outline
from symloop.models import ttl_seconds

TTL_PATTERN = r"[1-9]\d{0,3}[mh]"

AUTOMATIC = -1
"""As a marker's index: let the provider mark the last block itself. It takes a slot like any other."""


class Marker(NamedTuple):
    """Cache the request up to and including block `index`. With no `ttl`, the policy's applies."""

    index: int  # type: ignore[assignment]
    ttl: str | None = None


Markers = tuple[Marker, ...]


class Notice(NamedTuple):
    """Why the cache does less than was asked for. The message holds no prompt text."""

    code: str
    message: str


def in_order(markers: Sequence[Marker]) -> list[Marker]:
    """As the provider reads them: by block, with the automatic one last."""
    return sorted(markers, key=lambda marker: (marker.index == AUTOMATIC, marker.index))


def broken_rule(markers: Sequence[Marker], outline: Outline) -> str | None:
    """The first of the provider's rules that these markers break. They are in order, with concrete TTLs."""
    rules, blocks = outline.model.rules, outline.blocks
    if len(markers) > rules.slots:
        return f"{len(markers)} markers are too many: {outline.model.name} takes {rules.slots}, the caller's included"
    previous = None
    for marker in markers:
        index, ttl = marker
        if ttl not in rules.ttls:
            return f"the TTL {ttl!r} is not one of {', '.join(rules.ttls)}"
        if index == AUTOMATIC:
            if not rules.automatic:
                return f"{outline.model.name} has no automatic marker"
        elif not 0 <= index < len(blocks):
            return f"there is no block {index} in a request of {len(blocks)}"
        elif not blocks[index].markable:
            return f"block {index} ({blocks[index].kind}) cannot carry a marker"
        if previous and previous.index == index:
            return f"block {index} is marked twice"
        if previous and previous.ttl != ttl:
            if index == AUTOMATIC and previous.index == outline.automatic_index:
                return f"the last block is marked for {previous.ttl}, and for {ttl} by the automatic marker"
            if rules.longest_ttl_first and ttl_seconds(ttl) > ttl_seconds(previous.ttl):
                return f"a {ttl} marker must not come after the {previous.ttl} marker on block {previous.index}"
        previous = marker
    return None


def fit_beside(pinned: Sequence[Marker], ours: Sequence[Marker], outline: Outline) -> list[Marker]:
    """Our markers, giving way to the caller's: off their blocks, and with TTLs that keep the order legal."""

    def place(marker: Marker) -> int:
        return outline.automatic_index if marker.index == AUTOMATIC else marker.index

    taken = {place(marker) for marker in pinned}
    fitted = []
    for marker in ours:
        if place(marker) in taken:
            continue
        ttl = marker.ttl
        if outline.model.rules.longest_ttl_first:
            ttl = max([ttl, *(pin.ttl for pin in pinned if place(pin) > place(marker))], key=ttl_seconds)
            ttl = min([ttl, *(pin.ttl for pin in pinned if place(pin) < place(marker))], key=ttl_seconds)
        fitted.append(Marker(marker.index, ttl))
    return fitted
