"""Sizing the hold for a draft, and learning from a bill that exceeds it."""

from __future__ import annotations

import os
from weakref import WeakKeyDictionary

from symloop.budget import Exhausted, Hold, HoldRequest
from symloop.budget.bound import Tariff, counted_bound, worst_tariff
from symloop.budget.correction import Correction, correction_key
from symloop.errors import ConfigError
from symloop.money import NOTHING, Amount
from symloop.providers import Provider
from symloop.providers.base import Account
from symloop.runtime.drafts import Draft
from symloop.runtime.prompt import End, Prompt
from symloop.runtime.run import Run
from symloop.session import Step
from symloop.usage import Usage

ANSWER_TOKENS = 1024
# Below this, asking the provider to count cannot win back enough to be worth a request.
WORTH_COUNTING_TOKENS = 1024

_UNCORRECTED = Correction()
_corrections: WeakKeyDictionary[Account, dict[str, Correction]] = WeakKeyDictionary()


def reported_part(prompt: Prompt, step: Step | None) -> tuple[int, End] | None:
    """The size that the provider reported for a start of this very request, and where that start ends."""
    if step and step.usage and step.usage.input_tokens and prompt.fingerprint(step.messages) == step.fingerprint:
        return step.usage.input_tokens, prompt.ends[step.messages]
    return None


class Quote:
    """The worst case of a draft: what the provider has reported of it, plus a bound on the rest."""

    def __init__(self, run: Run, draft: Draft) -> None:
        self._run, self._draft, self._model = run, draft, draft.provider.model
        self._correction = _corrections.get(draft.provider.account, {}).get(self._model.name, _UNCORRECTED)
        end = draft.prompt.ends[-1]
        self._reported, self._estimated, self._has_document = 0, end.bound_tokens, bool(end.documents)
        reported = reported_part(draft.prompt, run.session.last_step)
        self._last_step = run.session.last_step if reported else None
        if reported:
            self._reported, since = reported
            self._estimated -= since.bound_tokens
            self._has_document = end.documents > since.documents
        self._allowance = self._read_allowance()

    async def reserve(self) -> Hold:
        """Take the hold, or raise `Exhausted`."""
        draft = self._draft
        full = draft.max_output_tokens
        if self._run.budgets and self._estimated > WORTH_COUNTING_TOKENS:
            if not self._has_document:  # A document's bound is the whole window, which would crowd out other runs.
                try:
                    return await self._ask(full)
                except Exhausted:
                    pass
            counted = await draft.provider.count_tokens(draft.request(full))
            if counted and counted_bound(counted) < self._reported + self._estimated:
                self._reported, self._estimated = 0, counted_bound(counted)
        return await self._ask(min(full, draft.prompt.wire.min_output_tokens - 1 + draft.order.useful_output_tokens))

    def narrowed(self, hold: Hold, prompt_usage: Usage | None) -> Amount:
        """What a broken call may have cost. Its input can be known from the first event; its output cannot."""
        if prompt_usage is None:
            return hold.amount
        known = Amount(self._correction.price(self._model.cost(prompt_usage)), prompt_usage.input_tokens)
        return known.plus(self._tariff(prompt_usage.input_tokens).of(0, hold.output_tokens))

    async def learn_from_overrun(self, hold: Hold, usage: Usage, charged: Amount) -> None:
        listed = self._listed_tariff(usage.input_tokens)
        learned = Correction.after(
            estimated=self._estimated,
            counted=usage.input_tokens - self._reported - self._allowance.tokens,
            excess_output=usage.output_tokens - hold.output_tokens,
            expected_pico=listed.of(usage.input_tokens, usage.output_tokens).pico or 0,
            billed_pico=charged.pico or 0,
        )
        _remember(self._draft.provider, learned)
        if self._run.store.durable:
            await self._run.store.update_document(
                correction_key(self._model.name), lambda stored: list(learned.merged(Correction(*stored or ())))
            )

    async def _ask(self, min_output_tokens: int) -> Hold:
        run, draft = self._run, self._draft
        tokens = self._reported + self._correction.tokens(self._estimated)
        tokens = min(tokens, self._model.rules.context_window or tokens)  # A longer prompt is rejected, unbilled.
        tariff, keep_free = self._tariff(tokens), NOTHING
        if draft.order.keeps_room and run.budgets:
            keep_free = self._room_for_an_answer(tariff, tokens)
            if likely := self._likely_charge(tariff, tokens):  # The answer is best effort, so it can count on that.
                keep_free = keep_free.less(tariff.of(tokens, min_output_tokens).less(likely))
        ask = HoldRequest(
            id=os.urandom(12).hex(),
            pots=run.pots(),
            model=self._model.name,
            purpose=draft.order.purpose,
            fixed=tariff.of(tokens, 0),
            per_output_token=tariff.per_output_token,
            max_output_tokens=draft.max_output_tokens,
            min_output_tokens=min_output_tokens,
            keep_free=keep_free,
            request_hash=draft.sha256,
            wait=draft.order.purpose != "refresh",
        )
        unsaved = run.journal.unsaved()
        hold = await run.store.reserve(ask, unsaved)
        run.journal.mark_saved(unsaved)
        return hold

    def _likely_charge(self, tariff: Tariff, tokens: int) -> Amount | None:
        """Of a step that should read what the last one left: that one's charge, and the worst case for what is new."""
        last, plan = self._last_step, self._draft.plan
        if not (last and last.usage and self._draft.order.purpose == "step") or (plan.ours and not plan.entries):
            return None
        return Amount(last.pico, last.usage.total_tokens).plus(tariff.of(max(0, tokens - last.usage.input_tokens), 0))

    def _room_for_an_answer(self, tariff: Tariff, tokens: int) -> Amount:
        """The hold of the next call, supposing that the next turn adds as much as the last."""
        ends, wire = self._draft.prompt.ends, self._draft.prompt.wire
        before = ends[max(0, len(ends) - 3)]
        growth = ends[-1].bound_tokens - before.bound_tokens if ends[-1].documents == before.documents else 0
        answer_tokens = min(ANSWER_TOKENS, ANSWER_TOKENS // 4 + tokens // 8)  # Little was found, little is said.
        output_tokens = min(self._run.settings.max_output_tokens, wire.min_output_tokens + answer_tokens)
        return tariff.of(tokens + growth + ANSWER_TOKENS // 4, output_tokens)

    def _listed_tariff(self, tokens: int) -> Tariff:
        return worst_tariff(self._model, tokens, self._draft.plan.ttls, self._draft.prompt.wire.surcharges)

    def _tariff(self, tokens: int) -> Tariff:
        tariff = self._listed_tariff(tokens)
        if self._correction is not _UNCORRECTED:
            tariff = self._correction.tariff(tariff)
        return tariff if self._allowance is NOTHING else tariff._replace(extra=tariff.extra.plus(self._allowance))

    def _read_allowance(self) -> Amount:
        allowance, unbounded = self._run.settings.allowance, self._run.toolbox.provider_tools
        if unbounded and self._run.budgets and allowance is None:
            raise ConfigError(
                f"The provider runs {', '.join(unbounded)} itself, so the request does not bound its cost. Under a "
                'budget, state the most that it may add to one call: allowance=Allowance(usd="0.25", tokens=100_000).'
            )
        return allowance.amount if allowance and unbounded and self._draft.max_output_tokens else NOTHING


async def load_corrections(run: Run) -> None:
    """Take over what other processes have learned."""
    if run.store.durable:
        stored = await run.store.get_documents(*(correction_key(provider.model.name) for provider in run.providers))
        for provider, correction in zip(run.providers, stored, strict=True):
            if correction:
                _remember(provider, Correction(*correction))


def _remember(provider: Provider, correction: Correction) -> None:
    known = _corrections.setdefault(provider.account, {})
    known[provider.model.name] = correction.merged(known.get(provider.model.name, _UNCORRECTED))
