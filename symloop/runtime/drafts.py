"""A request made ready for one provider: encoded, in its epoch, with markers placed and validated."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from symloop import events
from symloop.cache import Marker, Markers, Notice, Plan, Policy, WaitKind
from symloop.errors import ConfigError
from symloop.messages import Message, Purpose, Reply, json_bytes
from symloop.providers import Provider
from symloop.providers.base import WireRequest
from symloop.providers.wire import RequestTail, Wire
from symloop.runtime.prompt import Body, Prompt
from symloop.runtime.run import Run
from symloop.session import Epoch, Record

# Above this the SDKs refuse to wait for a whole reply, since idle connections get dropped.
MAX_UNSTREAMED_TOKENS = 21_333
MAX_SUMMARY_TOKENS = 8000


@dataclass(frozen=True, slots=True)
class Order:
    """What a paid call is for."""

    purpose: Purpose
    messages: int
    """How many of the session's messages to send."""
    note: Message | None = None
    """Sent after them. Only a closing note is kept."""
    useful_output_tokens: int = 256
    """The floor to which a tight budget may lower the output limit."""
    keeps_room: bool = False
    """Go ahead only if one more call would fit afterwards."""
    keep: Callable[[Reply], Sequence[Record]] = lambda reply: ()
    """What the session keeps of the reply. It is saved with the settlement."""


@dataclass(slots=True)
class Draft:
    order: Order
    provider: Provider
    prompt: Prompt
    new_epoch: Epoch | None
    """Recorded only if the call succeeds, so that a failed fallback drops no thinking."""
    policy: Policy
    plan: Plan
    body: Body
    max_output_tokens: int
    streamed: bool
    conversation: str
    tenant: str | None

    def tail(self, output_tokens: int) -> bytes:
        last = self.prompt.ends[-1].last_sent
        assert last is not None
        plan = self.plan
        is_placed = bool(plan.markers or (self.policy.enabled and self.provider.model.rules.slots))
        finish = RequestTail(
            last, output_tokens, self.streamed, plan.automatic, is_placed, self.conversation, self.tenant
        )
        return self.prompt.wire.tail(finish)

    def sha256(self, output_tokens: int) -> str:
        return self.body.sha256(self.tail(output_tokens))

    def request(self, output_tokens: int) -> WireRequest:
        return WireRequest([*self.body.chunks, self.tail(output_tokens)], self.prompt.wire.headers, self.streamed)


def draft(run: Run, order: Order) -> Draft:
    provider = run.providers[0]
    prompt, new_epoch = current_prompt(run)
    prompt.follow(run.session.messages, order.messages, order.note)
    wire = prompt.wire
    policy, notices = policy_for(run, provider)
    pinned = run.toolbox.pinned + _prompt_markers(run, prompt)
    if provider is not run.compiled.providers[0]:  # They were written for the first model's rules.
        blocks, rules = prompt.outline.blocks, provider.model.rules
        pinned = tuple(marker for marker in pinned if marker.ttl in rules.ttls and blocks[marker.index].markable)
    if (pinned or wire.own_automatic) and policy.explicit:
        raise ConfigError("A raw cache_control cannot be combined with an explicit cache policy. Remove one of them.")
    plan = run.journal.planner.plan(
        prompt.outline,
        policy,
        now=run.settings.clock.now(),
        learned=run.compiled.learned,
        pinned=pinned,
        pinned_automatic=wire.own_automatic,
        refresh=refreshable_waits(run, wire),
        lasting=prompt.ends[order.messages].blocks if order.purpose == "summary" else None,
        purpose="step" if order.purpose == "closing" else order.purpose,
    )
    for notice in (*notices, *plan.notices):
        if notice.code not in run.notices:
            run.notices[notice.code] = notice
            run.emit(events.CacheNotice, notice.code, notice.message)
    output_tokens = output_limit(run, wire, order.purpose)
    is_watched = run.consumer is not None and order.purpose in ("step", "closing")
    namespaces = [name for each in run.lineage() if (name := each.settings.cache_namespace)]
    return Draft(
        order,
        provider,
        prompt,
        new_epoch,
        policy,
        plan,
        prompt.body(plan.markers),
        output_tokens,
        streamed=is_watched or output_tokens > MAX_UNSTREAMED_TOKENS,
        conversation=_opaque(run.session.user, run.session.id),
        tenant=_opaque(*namespaces) if namespaces else None,
    )


def current_prompt(run: Run) -> tuple[Prompt, Epoch | None]:
    """The conversation's prompt for the provider in use, and the epoch that sending it would start."""
    head, session, state = run.toolbox.head(run.providers[0]), run.session, run.journal.working
    epoch, model, new_epoch = session.epoch, head.wire.model.name, None
    prefix = head.prefix
    if run.providers[0] is not run.compiled.providers[0]:
        # The same model again is another account, which can read neither the first one's cache nor its reasoning.
        prefix += "+" * [each for each in run.compiled.providers if each.model.name == model].index(run.providers[0])
    if epoch is None or (epoch.model, epoch.prefix) != (model, prefix):
        instructions_tokens = head.ends[0].guess_tokens - head.tools_tokens
        epoch = new_epoch = Epoch(model, prefix, len(session.messages), head.tools_tokens, instructions_tokens)
    if not state.prompt or state.prompt.wire is not head.wire or state.prompt.stale_messages != epoch.stale_messages:
        state.prompt = head.branch(epoch.stale_messages)
    return state.prompt, new_epoch


def policy_for(run: Run, provider: Provider) -> tuple[Policy, Sequence[Notice]]:
    # A fallback does what it can of a policy that was chosen for the first model.
    return run.policy.for_model(provider.model, lenient=provider is not run.compiled.providers[0])


def output_limit(run: Run, wire: Wire, purpose: Purpose = "step") -> int:
    if purpose == "refresh":
        return wire.refresh_output_tokens or 0
    limit, rules = run.settings.max_output_tokens, wire.model.rules
    if purpose == "summary":  # A limit that suits short answers would cut every summary off.
        last = run.session.last_step
        known_to_fit = last.usage.input_tokens if last and last.usage else 0
        room = rules.context_window // 8 if rules.context_window else known_to_fit // 4
        limit = max(limit, min(room, MAX_SUMMARY_TOKENS))
    limit = min(limit, rules.max_output_tokens or limit)
    if limit < wire.min_output_tokens:
        raise ConfigError(f"max_output_tokens={limit} is too low. These options need {wire.min_output_tokens} or more.")
    return limit


def refreshable_waits(run: Run, wire: Wire) -> frozenset[WaitKind]:
    # A refresh reads the whole prompt, which is cheap in dollars and full price in tokens.
    counts_tokens = any(budget.tokens is not None for budget, _ in run.budgets) or any(
        balance.limit_tokens is not None for balance in run.balances
    )
    is_wanted = not counts_tokens if run.policy.keep_alive is None else run.policy.keep_alive
    if not is_wanted or wire.refresh_output_tokens is None:
        return frozenset()
    return frozenset(("tool", "user") if run.journal.working.holders else ("tool",))


def _prompt_markers(run: Run, prompt: Prompt) -> Markers:
    if run.marked_prompt is None:
        return ()
    position, message, marks = run.marked_prompt
    if position + 1 >= len(prompt.ends) or prompt.ends[position + 1].message is not message:
        return ()  # A summary has replaced it.
    return tuple(Marker(prompt.ends[position].blocks + index, ttl) for index, ttl in marks)


def _opaque(*names: str | None) -> str:
    return hashlib.sha256(json_bytes(names)).hexdigest()[:32]
