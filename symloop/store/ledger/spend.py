"""The spend report: what was spent in a range of days, by model, agent, user, session, day or any tag.

Reading a million entries would take many seconds, so the store keeps running totals for each label and day. A
settlement does not update them itself, because every process would then wait for the same few lines. It leaves a copy
of its entry as an uncounted row, in its own transaction. Those rows are added to the totals now and then, and before
each report, so a report always adds up to the ledger exactly.

A charge belongs to the UTC day on which its hold was reserved, and so do later corrections of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from itertools import islice
from typing import Any, NamedTuple

from symloop.budget.balance import effect
from symloop.budget.pot_keys import escape, unescape, window
from symloop.budget.scope import TAG_NAME_RULE, is_tag_name
from symloop.errors import ConfigError
from symloop.money import Amount
from symloop.store.backends.backend import Backend, Figures, SpendKey, Transaction
from symloop.store.rows import UNCOUNTED, UncountedRow

LABELS = ("model", "agent", "user", "session", "day")
COUNT_EVERY = 200
COUNTED_PER_COMMIT = 1000

_LOCK = "spend totals"
_EVERYONE = ""
# The totals under this name have the tags' names as their values. No tag can be called this.
_TAG_NAMES = "tag names"

Day = date | str | None


class Spend(NamedTuple):
    """One line of a spend report."""

    value: str | None
    """The model, agent, user, session, day or tag value. None stands for the calls that have none."""
    calls: int
    unpriced_calls: int
    """Calls on a model with no known price. Their tokens are counted, and their cost is not."""
    spent_pico: int
    spent_tokens: int
    uncertain_pico: int
    uncertain_tokens: int
    saved_pico: int
    """How much more the calls would have cost with no cache."""
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int

    @property
    def spent(self) -> Amount:
        """What the settled calls cost."""
        return Amount(self.spent_pico, self.spent_tokens)

    @property
    def uncertain(self) -> Amount:
        """What is charged for calls whose real cost is not known."""
        return Amount(self.uncertain_pico, self.uncertain_tokens)


class SpendTotals:
    """The spend totals of one backend. `Store` documents each method."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._until_next_count = COUNT_EVERY

    def note_settlement(self) -> None:
        """Have the uncounted rows added up in the background, if enough of them have gathered."""
        self._until_next_count -= 1
        if self._until_next_count <= 0:
            self._until_next_count = COUNT_EVERY
            self._backend.run_later(_count_some, locks=[_LOCK], until_done=False)

    async def report(self, by: str, *, since: Day, until: Day, user: str | None) -> list[Spend]:
        if by not in LABELS and not is_tag_name(by):
            raise ConfigError(f"by={by!r:.70} is not known. Use {', '.join(LABELS)} or a tag's name. {TAG_NAME_RULE}")
        days, whose = day_range(since, until), _EVERYONE if user is None else escape(user) or "/"

        def work(tx: Transaction) -> tuple[dict[str, Figures], dict[str, Figures]]:
            # Every call has a model, so the models' lines together are the whole.
            whole = tx.sum_spend("model", user=whose, days=days, group_by="day" if by == "day" else "value")
            if by in ("model", "day"):
                return whole, whole
            if by == "user" and user is not None:
                return {whose: _total(whole.values())}, whole
            return tx.sum_spend(by, user=whose, days=days, group_by="value"), whole

        await self._count_all()
        groups, whole = await self._backend.run(work, locks=[_LOCK])
        lines = [Spend(unescape(value), *figures) for value, figures in groups.items() if any(figures)]
        if by == "day":
            return sorted(lines)
        unlabelled = list(map(int.__sub__, _total(whole.values()), _total(groups.values())))
        if any(unlabelled):
            lines.append(Spend(None, *unlabelled))
        return sorted(lines, key=lambda line: (-line.spent_pico - line.uncertain_pico, line.value or ""))

    async def tag_names(self) -> list[str]:
        await self._count_all()
        days = day_range(None, None)
        return sorted(
            await self._backend.run(lambda tx: tx.sum_spend(_TAG_NAMES, user=_EVERYONE, days=days, group_by="value"))
        )

    async def count_some(self) -> int:
        """Add some of the uncounted rows to the totals, and return how many."""
        return await self._backend.run(_count_some, locks=[_LOCK])

    async def _count_all(self) -> None:
        while await self.count_some() == COUNTED_PER_COMMIT:
            pass


def day_range(since: Day, until: Day) -> tuple[str, str]:
    """The first and the last day of a range, as text that sorts. None leaves that end open."""
    first, last = _day_text(since, "since") or "0000", _day_text(until, "until") or "9999"
    if first > last:
        raise ConfigError(f"since={first} is after until={last}. Give the earlier day first.")
    return first, last


def day_of(entry: Mapping[str, Any]) -> str:
    """The day that an entry's charge belongs to."""
    return window("day", entry["reserved_at_ms"] / 1000)


def totals_of(entries: Iterable[Mapping[str, Any]]) -> dict[SpendKey, Figures]:
    """What these entries, which each end or correct a hold, add to the totals."""
    by_labels: dict[tuple[Any, ...], list[Figures]] = {}
    for entry in entries:
        labels = (day_of(entry), entry["model"], entry.get("agent"), entry.get("user"), entry.get("session"))
        by_labels.setdefault((*labels, *entry.get("tags", {}).items()), []).append(_figures_of(entry))
    by_key: dict[SpendKey, list[Figures]] = {}
    for labels, each in by_labels.items():
        figures = _total(each)
        for key in _keys_for(*labels):
            by_key.setdefault(key, []).append(figures)
    return {key: _total(each) for key, each in by_key.items()}


def _count_some(tx: Transaction) -> int:
    rows = list(islice(tx.scan(UNCOUNTED, UncountedRow), COUNTED_PER_COMMIT))
    tx.add_spend(totals_of(row.entry for _, row in rows))
    for key, _ in rows:
        tx.delete(key, UncountedRow)
    return len(rows)


def _keys_for(
    day: str, model: str, agent: str | None, user: str | None, session: str | None, *tags: tuple[str, str]
) -> Iterator[SpendKey]:
    """The lines that a call with these labels counts towards: among everyone's calls, and among its user's."""
    labels = {"model": model, "agent": agent, "session": session, **dict(tags)}
    # Two users can each have a session with the same id.
    among_everyone = {**labels, "user": user, "session": f"{user}/{session}" if user and session else session}
    for whose, its_labels in ((_EVERYONE, among_everyone), *([(escape(user), labels)] if user else ())):
        for name, value in its_labels.items():
            if value or name == "model":
                yield SpendKey(name=name, user=whose, value=escape(value or ""), day=day)
    for name, _ in tags:
        yield SpendKey(name=_TAG_NAMES, user=_EVERYONE, value=name, day=day)


def _figures_of(entry: Mapping[str, Any]) -> Figures:
    change, usage = effect(entry), entry.get("usage") or {}
    is_correction, is_voided = entry["kind"] == "corrected", entry.get("outcome") == "voided"
    unpriced = change.spent.unpriced + change.uncertain.unpriced
    return Figures(
        calls=-1 if is_voided else int(not is_correction),
        unpriced_calls=unpriced,
        spent_pico=change.spent.pico,
        spent_tokens=change.spent.tokens,
        uncertain_pico=change.uncertain.pico,
        uncertain_tokens=change.uncertain.tokens,
        saved_pico=entry.get("saved_pico", 0),
        input_tokens=usage.get("input_tokens") or 0,
        output_tokens=usage.get("output_tokens") or 0,
        cache_read_tokens=usage.get("cache_read_tokens") or 0,
        cache_write_tokens=usage.get("cache_write_tokens") or 0,
    )


def _total(figures: Iterable[Figures]) -> Figures:
    each = list(figures)
    return each[0] if len(each) == 1 else Figures(*map(sum, zip(*each, strict=True)))


def _day_text(day: Day, what: str) -> str | None:
    if day is None:
        return None
    try:
        if not isinstance(day, datetime):  # Totals are kept by the day, so a time could only be ignored.
            return (day if isinstance(day, date) else date.fromisoformat(day.strip())).isoformat()
    except (ValueError, AttributeError):
        pass
    raise ConfigError(f"{what}={day!r:.60} is not a day. Give a date, or write it as 2027-01-31. Days are in UTC.")
