"""Finding out whether a request missed the cache, why, and what that cost."""

from __future__ import annotations

from symloop.cache.digests import RequestDigests, head_blocks
from symloop.cache.entries import Entry, can_read
from symloop.cache.markers import Markers
from symloop.cache.misses import Cause, Miss
from symloop.cache.outline import Outline
from symloop.cache.plan import Plan
from symloop.cache.state import PlannerState
from symloop.usage import Usage

# Providers count the same prefix a few tokens differently from one request to the next.
_READ_SLACK_TOKENS = 16
# Our size of a marked prefix is an estimate, so one that seems a little over the minimum may be under it.
_MINIMUM_MARGIN = 1.25


def find_miss(
    before: PlannerState, outline: Outline, plan: Plan, usage: Usage, *, hit: Entry | None, now: float
) -> Miss | None:
    """Compare what a request read with what the last one left in the cache. `hit` is the entry that we expected."""
    last, model, read, markers = before.last, outline.model, usage.cache_read_tokens, plan.marked(outline)
    provider_manages = plan.policy.enabled and not model.rules.slots
    if read is None or last.last_marked < 0 or not (markers or provider_manages):
        return None
    tokens = min(last.cached_tokens or last.marked_tokens, usage.input_tokens) - read
    if tokens <= (_READ_SLACK_TOKENS if read else 0):
        return None
    if change := _what_changed(before, outline, plan.shared):
        cause, detail = change
        if cause is Cause.CLEARED and before.entries and now >= before.entries[-1].expires_at:
            cause, detail = _why_unread(before, outline, markers, hit, now)  # The clearing spoiled nothing.
    elif provider_manages or (read > tokens and not last.is_reported):
        return None  # Nothing is promised about a managed cache, and an estimate is no proof of a small loss.
    else:
        cause, detail = _why_unread(before, outline, markers, hit, now)
    if model.prices is None:
        return Miss(cause, detail, tokens, None)
    rates = model.prices.rates(usage.input_tokens, usage.surcharges)
    written = min(tokens, usage.cache_write_tokens or 0)
    paid = written * rates.write_at(markers[-1].ttl if markers else None) + (tokens - written) * rates.input
    return Miss(cause, detail, tokens, paid - tokens * rates.read)


def _what_changed(before: PlannerState, outline: Outline, shared: int) -> tuple[Cause, str] | None:
    """The first difference between this request and the part of the last one that was marked."""
    digests = before.digests
    if outline.model.name != digests.model:
        return Cause.MODEL_CHANGED, f"from {digests.model} to {outline.model.name}"
    if outline.head_digest != digests.head_digest:
        return _head_change(digests, outline)
    if outline.settings != digests.settings:
        names = {name for name, _ in outline.settings.items() ^ digests.settings.items()}
        return Cause.SETTING_CHANGED, f"{', '.join(sorted(names))} changed"
    if shared > before.last.last_marked:
        return None
    if before.last.was_summary:
        return Cause.COMPACTED, "the history was replaced by its summary"
    number = shared - outline.head_count + 1
    if before.was_cleared:
        return Cause.CLEARED, f"old tool results were cleared, from block {number} of the messages on"
    if shared == len(outline):
        return Cause.MESSAGE_CHANGED, f"the messages were cut before block {number}"
    return Cause.MESSAGE_CHANGED, f"block {number} of the messages ({outline.blocks[shared].kind}) differs"


def _head_change(digests: RequestDigests, outline: Outline) -> tuple[Cause, str]:
    for kind, cause in (("tool", Cause.TOOLS_CHANGED), ("instructions", Cause.INSTRUCTIONS_CHANGED)):
        before, after = (
            {
                each.label or f"block {number}": each.own_digest
                for number, each in enumerate(head, 1)
                if each.kind == kind
            }
            for head in (digests.head, head_blocks(outline))
        )
        changes = [f"{label} was removed" for label in before if label not in after]
        changes += [
            f"{label} {'changed' if label in before else 'was added'}"
            for label, digest in after.items()
            if before.get(label) != digest
        ]
        if changes:
            return cause, ", ".join(changes[:3]) + (f", and {len(changes) - 3} more" if len(changes) > 3 else "")
        if list(before) != list(after):
            return cause, "their order changed"
    return Cause.INSTRUCTIONS_CHANGED, "the instructions changed"


def _why_unread(
    before: PlannerState, outline: Outline, markers: Markers, hit: Entry | None, now: float
) -> tuple[Cause, str]:
    """The cause of a miss where the request still starts as the last one did."""
    rules = outline.model.rules
    if not before.entries:
        size = before.last.marked_tokens
        if rules.min_tokens is None or size < rules.min_tokens * _MINIMUM_MARGIN:
            minimum = f"{rules.min_tokens:,}" if rules.min_tokens else "not known"
            return Cause.UNDER_MINIMUM, f"the marked prefix was about {size:,} tokens, and the minimum is {minimum}"
        return Cause.PROVIDER, "the provider cached nothing of the last request"
    entry = before.entries[-1]
    if now >= entry.expires_at:
        return Cause.EXPIRED, f"unused for {now - entry.used_at:,.0f} s, with a TTL of {entry.ttl}"
    beyond = [ttl for index, ttl in markers if index >= entry.index]
    if beyond and not any(can_read(rules, ttl, entry) for ttl in beyond):
        return Cause.TTL_RAISED, f"the {entry.ttl} entry was written again for {beyond[0]}"
    if hit is None or hit.index < entry.index:
        return Cause.BEYOND_LOOKBACK, f"no marker looks back as far as the entry at block {entry.index + 1}"
    return Cause.PROVIDER, "the entry was live and in reach, and the provider did not serve it"
