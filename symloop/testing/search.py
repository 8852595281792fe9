"""Looking for the smallest scenario in which a rule is broken."""

from __future__ import annotations

from collections.abc import Callable

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.strategies import SearchStrategy

from symloop.cache.placement import IllegalPlacement
from symloop.testing.scenario import Scenario, describe


class BrokenRule(Exception):
    """A rule, as the report words it."""


def search(cases: SearchStrategy[Scenario], check: Callable[[Scenario], None], subject: str, examples: int) -> None:
    """Raise AssertionError about `subject`, with the smallest case found, if `check` raises for any."""
    __tracebackhide__ = True
    failures: list[tuple[Scenario, Exception]] = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(cases)
    def keeps_the_rules(scenario: Scenario) -> None:
        try:
            check(scenario)
        except Exception as error:
            failures.append((scenario, error))
            raise

    try:
        keeps_the_rules()
    except Exception:
        # Impure code fails only some of the time, which Hypothesis would report as a flaky test.
        if not failures:
            raise
    if failures:
        scenario, error = failures[-1]
        ours = isinstance(error, BrokenRule | IllegalPlacement)
        rule = error.args[-1] if ours else f"it raised {error!r}"
        report = f"{subject} breaks a rule: {rule}.\n\nThe smallest case found:\n{describe(scenario)}"
        raise AssertionError(report) from (None if ours else error)
