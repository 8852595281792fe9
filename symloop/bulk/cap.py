"""Under a cap, a run begins only if what is left will also finish those that have begun."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from symloop.budget import Balance, Exhausted
from symloop.metering import Payer
from symloop.money import NOTHING, Amount

# Each run is allowed this much more than it is expected to cost.
_MARGIN = 1.25
# A run's last call needs room for its worst case, which is worth about this many runs.
_SPARE_RUNS = 3
# Prompts differ in size, so one that does not fit says little about the next.
_REFUSALS_TO_CLOSE = 20
# If the process dies, the holds of the calls on their way stay charged. They may be this much of what is left.
MOST_AT_RISK = 1 / 8


class Cap:
    """The pots that all of a job's runs share, and the runs that wait for room in them."""

    def __init__(self) -> None:
        self._balances: dict[str, Balance] | None = None
        self._reading = asyncio.Lock()
        self._begun: dict[Payer, Amount] = {}
        """Each with what it had spent when it was last counted."""
        self._waiting: deque[tuple[Payer, asyncio.Future[None]]] = deque()
        self._guess = self._dearest = self._spent = NOTHING
        self._whole_runs = 0
        self.queued_hold = NOTHING
        """The latest hold in a batch. Each run needs room for one, or its cache expires while it waits its turn."""
        self._cheapest_whole: Amount | None = None
        self._refusals = self._calls_at_risk = 0
        self._one_by_one, self._call_ended = asyncio.Lock(), asyncio.Event()
        self._closed_by: Exhausted | None = None

    @property
    def applies(self) -> bool:
        """Whether the runs share any limit."""
        return bool(self._balances)

    async def read(self, payer: Payer) -> None:
        """Find the shared pots, at the job's first call."""
        if self._balances is None:
            async with self._reading:
                if self._balances is None:
                    pots = [pot for pot in payer.pots() if pot.budget and pot.budget.per not in ("run", "session")]
                    found = await payer.store.balances_of(pots) if pots else ()
                    self._balances = {balance.pot: balance for balance in found if _limits(balance) != (None, None)}

    def ask_to_begin(self, payer: Payer, guess: Amount) -> asyncio.Future[None]:
        """Done once the run may go on to `check_open`. `guess` is a high one of its cost, for when none has ended."""
        self._guess = _larger(self._guess, guess)
        self._waiting.append((payer, future := asyncio.get_running_loop().create_future()))
        self._admit()
        return future

    def go_on(self, payer: Payer) -> None:
        """Count a run that an earlier start of the job began. It need not ask."""
        self._begun[payer] = NOTHING

    def check_open(self, payer: Payer) -> None:
        """Raise `Exhausted` once no more runs are to begin."""
        if self._closed_by:
            payer.refusal = Exhausted(self._closed_by.balance, self._closed_by.needed)
            raise payer.refusal

    def can_hold(self, hold: Amount, *, times: float) -> bool:
        """Whether what is left covers so many holds of this size."""
        return self._short_of(hold, times=times) is None

    @asynccontextmanager
    async def at_risk(self, hold: Amount) -> AsyncIterator[None]:
        """Surrounds a call that a crash would lose, so that no crash can leave a job without the money to finish."""
        async with self._one_by_one:
            while self._calls_at_risk and not self.can_hold(hold, times=(self._calls_at_risk + 1) / MOST_AT_RISK):
                self._call_ended.clear()
                await self._call_ended.wait()
            self._calls_at_risk += 1
        try:
            yield
        finally:
            self._calls_at_risk -= 1
            self._call_ended.set()

    def paid(self, payer: Payer) -> None:
        """Take note of a settlement."""
        if self._balances:
            self._balances.update((each.pot, each) for each in payer.balances if each.pot in self._balances)
            self._dearest, self._refusals = _larger(self._dearest, payer.spent), 0
            if payer in self._begun:
                self._spent = self._spent.plus(payer.spent.less(self._begun[payer]))
                self._begun[payer] = payer.spent

    def refused(self, error: Exhausted, *, has_begun: bool) -> None:
        """Take note of a call that did not fit."""
        if self._balances and error.balance.pot in self._balances:
            self._refusals += 1
            is_nearly_spent = self._short_of(self._cheapest_whole or self._dearest, times=_SPARE_RUNS)
            if (has_begun and is_nearly_spent) or self._refusals >= _REFUSALS_TO_CLOSE:
                self._closed_by = error

    def ended(self, payer: Payer, *, is_whole: bool) -> None:
        """A run is over. `is_whole` says that it went from its prompt to an answer in this start of the job."""
        if self._begun.pop(payer, None) is not None and is_whole:
            self._whole_runs += 1
            self._cheapest_whole = _smaller(self._cheapest_whole or payer.spent, payer.spent)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._closed_by or self._has_room()):
            payer, future = self._waiting.popleft()
            if not future.done():
                self._begun[payer] = NOTHING
                future.set_result(None)

    def _has_room(self) -> bool:
        if self._begun:
            return self.can_hold(
                self._expected().plus(self.queued_hold), times=_MARGIN * (len(self._begun) + 1 + _SPARE_RUNS)
            )
        if self._cheapest_whole and (short := self._short_of(self._cheapest_whole, times=1)):
            self._closed_by = Exhausted(short, self._cheapest_whole)  # What is left would buy only a part of an answer.
        return True

    def _expected(self) -> Amount:
        """What a run costs. Short runs end first, so the mean also counts what the unfinished ones have spent."""
        if not self._whole_runs:
            return _larger(self._dearest, self._guess)
        mean = Amount((self._spent.pico or 0) // self._whole_runs, self._spent.tokens // self._whole_runs)
        return _smaller(mean, self._dearest)

    def _short_of(self, amount: Amount, *, times: float) -> Balance | None:
        """A pot that has less left than so many times this amount."""
        for balance in (self._balances or {}).values():
            used = balance.spent.plus(balance.uncertain)
            for limit, gone, needed in zip(_limits(balance), used, amount, strict=True):
                if limit is not None and limit - (gone or 0) < (needed or 0) * times:
                    return balance
        return None


def _limits(balance: Balance) -> Iterable[int | None]:
    return balance.limit_pico, balance.limit_tokens


def _larger(left: Amount, right: Amount) -> Amount:
    return left.plus(right.less(left))


def _smaller(left: Amount, right: Amount) -> Amount:
    return left.less(left.less(right))
