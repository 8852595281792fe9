"""What each account's bills have shown about a model's worst case, kept for this process and shared in the store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from symloop.budget.correction import Correction, correction_key
from symloop.models import Model
from symloop.providers.base import Account
from symloop.store import Store

LAPSES_AFTER_S = 86_400
"""A correction that no bill has confirmed or faded for this long is dropped."""
TEST_AGAIN_AFTER_S = 60

_NONE = Correction()


@dataclass(slots=True)
class _Known:
    correction: Correction
    revised_at: float
    is_confirmed: bool = False
    """Whether a second bill has needed it, so that it does not come from one false report."""
    tested_at: float = -math.inf

    def at(self, now: float) -> Correction:
        return self.correction if now < self.revised_at + LAPSES_AFTER_S else _NONE

    def after(self, needed: Correction, now: float, *, is_test: bool) -> _Known:
        was = self.at(now)
        is_confirmed = was != _NONE and (self.is_confirmed or needed != _NONE)
        return _Known(needed if is_test and needed == _NONE else needed.merged(was.faded()), now, is_confirmed)

    def to_json(self) -> dict[str, Any] | None:
        document = self.correction.to_json()
        return document and document | {"revised_at": self.revised_at, "is_confirmed": self.is_confirmed}

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None, now: float) -> _Known:
        fields = stored or {}
        return cls(Correction.from_json(stored), fields.get("revised_at", now), fields.get("is_confirmed", False))


_known: WeakKeyDictionary[Account, dict[str, _Known]] = WeakKeyDictionary()


def correction_for(account: Account, model: Model, now: float) -> Correction | None:
    """How much larger than our bound this model's holds must be, or None."""
    known = _known.get(account, {}).get(model.name)
    return known.correction if known and known.at(now) != _NONE else None


def may_test_correction(account: Account, model: Model, now: float) -> bool:
    """Whether one call may go without the correction, to show if the single bill that it rests on was false."""
    known = _known[account][model.name]
    if known.is_confirmed or now < known.tested_at + TEST_AGAIN_AFTER_S:
        return False
    known.tested_at = now
    return True


async def revise_correction(
    store: Store, account: Account, model: Model, *, needed: Correction, now: float, is_test: bool
) -> None:
    """Let the correction fade by one bill, but not below what that bill `needed`: here, and in the store.

    A test that needed none removes it.
    """
    by_model = _known.setdefault(account, {})
    by_model[model.name] = by_model.get(model.name, _Known(_NONE, now)).after(needed, now, is_test=is_test)
    if store.durable:
        await store.update_document(
            correction_key(model.name),
            lambda stored: _Known.from_json(stored, now).after(needed, now, is_test=is_test).to_json(),
        )


async def load_corrections(store: Store, models: Sequence[tuple[Account, Model]], now: float) -> None:
    """Take over what the processes on this store have learned of these models."""
    if store.durable:
        documents = await store.get_documents(*(correction_key(model.name) for _, model in models))
        for (account, model), stored in zip(models, documents, strict=True):
            if stored or account in _known:
                by_model, loaded = _known.setdefault(account, {}), _Known.from_json(stored, now)
                loaded.tested_at = by_model.get(model.name, loaded).tested_at
                by_model[model.name] = loaded
