"""The planner's side of a wait: when to refresh during it, and what to remember of it once it ends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from symloop.cache.outline import Outline
from symloop.cache.plan import Plan
from symloop.cache.policy import Policy, learned_by
from symloop.cache.state import PlannerState
from symloop.cache.waits import IDLE_LIMIT_S, REFRESH_MARGIN_S, Pace, Pause, Wait, WaitEnded, WaitKind
from symloop.models import ttl_seconds

_MAX_PAUSES = 24
# For a strategy with no `refresh` of its own. A tool nearly always returns, and a person often does not.
_USER_REFRESHES = 4


def refresh_time(state: PlannerState) -> float | None:
    """Shortly before the deepest entry expires, or None if it will not be refreshed."""
    if not (state.may_refresh and state.wait and state.entries):
        return None
    due = state.entries[-1].expires_at - REFRESH_MARGIN_S
    return due if due - state.last.started_at <= IDLE_LIMIT_S else None


def is_worth_refreshing(state: PlannerState, policy: Policy, *, now: float, learned: Mapping[str, Any] | None) -> bool:
    """The strategy's answer, within the rule that a wait's refreshes cost at most the rewrite that they avoid."""
    last, wait = state.last, state.wait
    if not (wait and policy.refreshes and refresh_time(state) is not None and now < state.entries[-1].expires_at):
        return False
    price = max(last.refresh_pico, wait.spent_pico // max(1, wait.refreshes))
    if last.saving_pico <= 0 or wait.spent_pico + price > last.saving_pico:
        return False
    decide = getattr(policy.strategy, "refresh", None)
    if decide is None:
        return wait.kind == "tool" or wait.refreshes < _USER_REFRESHES
    question = Wait(
        kind=wait.kind,
        idle_s=now - last.started_at,
        refreshes=wait.refreshes,
        extends_s=ttl_seconds(state.entries[-1].ttl) - REFRESH_MARGIN_S,
        price=price,
        saving=last.saving_pico,
        tokens=last.tokens,
        pace=state.pace,
        learned=learned_by(policy, learned),
    )
    return bool(decide(question))


def end_wait(state: PlannerState, outline: Outline, plan: Plan, now: float) -> WaitEnded | None:
    """Count the request that was sent `now` into the conversation's pace, and describe the wait before it, if any."""
    (steps, turns, pauses), ended = state.pace, None
    if steps and state.wait:
        kind: WaitKind = "user" if state.wait.involved_user else "tool"
        gap_s, ttls = max(0.0, now - state.last.started_at), outline.model.rules.ttls
        ended = WaitEnded(kind, state.last.tokens, state.pace, gap_s, _fraction_repeated(state, outline, plan))
        turns += kind == "user"
        if ended.shared < 1 or (ttls and gap_s >= ttl_seconds(ttls[0])):
            pauses = (*pauses, Pause(kind, round(gap_s), ended.shared))[-_MAX_PAUSES:]
    state.pace, state.wait = Pace(steps + 1, turns, pauses), None
    return ended


def _fraction_repeated(state: PlannerState, outline: Outline, plan: Plan) -> float:
    """How much of the last request this one starts with."""
    if outline.settings != state.digests.settings or not plan.shared:
        return 0.0
    # A clearing is our own choice, often made because the entry had expired. It is no sign that keeping it was useless.
    if plan.shared >= state.last.lasting or state.was_cleared:
        return 1.0
    return min(1.0, round(outline.blocks[plan.shared - 1].end * state.last.scale / max(1, state.last.tokens), 2))
