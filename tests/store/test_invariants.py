"""Any sequence of operations keeps each store equal to a model that is simple enough to trust."""

import asyncio
import os

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from symloop.budget import Budget, Exhausted, Settlement
from tests.store.helpers import ask, cost, new_store


def test_the_ledger_matches_its_model(url):
    store = new_store(url)

    class Ledger(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.name = os.urandom(4).hex()
            self.limits = {"alice": 100, "bob": 100, "carol": 100}
            self.budget = Budget(tokens=100, name=self.name, per="user")
            self.charges = {}  # Each hold's state, tokens and users
            run(store.set_limit(self.name, tokens=100, per="user"))

        def total(self, user, *states):
            return sum(tokens for state, tokens, users in self.charges.values() if state in states and user in users)

        def having(self, *states):
            return [hold for hold, (state, _, _) in self.charges.items() if state in states]

        @rule(
            users=st.lists(st.sampled_from(["alice", "bob", "carol"]), min_size=1, max_size=3),
            tokens=st.integers(0, 40),
            most=st.integers(5, 60),
            keep_free=st.integers(0, 10),
        )
        def reserve(self, users, tokens, most, keep_free):
            room = {user: self.limits[user] - self.total(user, "settled", "uncertain") - keep_free for user in users}
            output = min(most, min(room.values()) - tokens)
            fits = output >= 5 and all(self.total(user, "open") + tokens + output <= room[user] for user in users)
            pots = tuple(ask(self.budget, user=user).pots[0] for user in users)
            request = ask(tokens=tokens, output=(5, most), pots=pots, keep_free=cost(keep_free), wait=False)
            try:
                hold = run(store.reserve(request))
            except Exhausted:
                assert not fits
            else:
                assert (fits, hold.output_tokens) == (True, output)
                self.charges[hold] = ("open", tokens + output, users)

        @precondition(lambda self: self.charges)
        @rule(data=st.data(), kind=st.sampled_from(["settled", "voided", "uncertain"]))
        def end_any_hold_even_twice(self, data, kind):
            hold = data.draw(st.sampled_from(list(self.charges)))
            state, charged, users = self.charges[hold]
            tokens = data.draw(st.integers(0, charged))
            run(store.settle(hold, Settlement(kind, cost(tokens))))
            if state in ("open", "uncertain"):
                self.charges[hold] = (kind, tokens, users)

        @precondition(lambda self: self.having("uncertain"))
        @rule()
        def reconcile(self):
            hold = self.having("uncertain")[0]
            run(store.reconcile(hold.id, usd=0, tokens=0))
            self.charges[hold] = ("settled", 0, [])

        @rule(user=st.sampled_from(["alice", "bob"]), tokens=st.integers(0, 30))
        def top_up(self, user, tokens):
            run(store.top_up(self.name, user=user, tokens=tokens))
            self.limits[user] += tokens

        @invariant()
        def balances_are_the_models_and_within_their_limits(self):
            found = {balance.pot.split("/")[0]: balance for balance in run(store.balances(name=self.name))}
            for user, limit in self.limits.items():
                expected = [cost(self.total(user, state)) for state in ("settled", "open", "uncertain")]
                balance = found.get(f"user={user}")
                assert expected == ([balance.spent, balance.held, balance.uncertain] if balance else [cost(0)] * 3)
                assert sum(amount.tokens for amount in expected) <= limit

        def teardown(self):
            assert run(store.verify()).problem is None

    with asyncio.Runner() as runner:
        run = runner.run
        try:
            run_state_machine_as_test(Ledger, settings=settings(max_examples=8, stateful_step_count=25))
        finally:
            run(store.close())
