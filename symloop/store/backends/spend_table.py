"""How the spend totals are kept in SQL, where the database adds them up.

64 bits of picodollars are only $9 million, so each amount of money takes two columns: whole millidollars, and the
picodollars that are left over.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from symloop.store.backends.backend import Figures, SpendKey

_PICO_PER_MILLI = 10**9
_MONEY = {Figures._fields.index(name): name.replace("_pico", "_milli") for name in Figures._fields if "_pico" in name}
_COLUMNS = (*Figures._fields, *_MONEY.values())

ADD = (
    f"INSERT INTO symloop_spend (name, owner, value, day, {', '.join(_COLUMNS)}) VALUES {{}} "
    "ON CONFLICT (name, owner, value, day) DO UPDATE SET "
    + ", ".join(f"{column} = symloop_spend.{column} + excluded.{column}" for column in _COLUMNS)
)


def select_sums(group_by: str) -> str:
    """The query for one label, one user, a first day and a last day."""
    sums = ", ".join(f"sum({column})" for column in _COLUMNS)
    conditions = "name = ? AND owner = ? AND day >= ? AND day <= ?"
    return f"SELECT {group_by}, {sums} FROM symloop_spend WHERE {conditions} GROUP BY {group_by}"


def to_columns(changes: Mapping[SpendKey, Figures]) -> list[list[Any]]:
    """The rows for `ADD`."""
    rows = []
    for key, figures in changes.items():
        columns = list(figures)
        for index in _MONEY:
            milli, columns[index] = divmod(columns[index], _PICO_PER_MILLI)
            columns.append(milli)
        rows.append([*key, *columns])
    return rows


def from_columns(rows: Sequence[Sequence[Any]]) -> dict[str, Figures]:
    """Read the result of `select_sums`."""
    sums = {}
    for group, *found in rows:
        columns = list(map(int, found))
        for index in reversed(_MONEY):
            columns[index] += columns.pop() * _PICO_PER_MILLI
        sums[group] = Figures._make(columns)
    return sums
