"""What each account's bills have shown about a model's worst case, kept for this process and shared in the store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from symloop.budget.correction import Correction, correction_key
from symloop.models import Model
from symloop.providers.base import Account
from symloop.store import Store

LAPSES_AFTER_S = 86_400
"""A correction fades with ordinary bills. One so large that no call fits would never get any, so it also lapses."""

_NONE = Correction()


class _Dated(NamedTuple):
    correction: Correction
    revised_at: float


_known: WeakKeyDictionary[Account, dict[str, _Dated]] = WeakKeyDictionary()


def correction_for(account: Account, model: Model, now: float) -> Correction | None:
    """How much larger than our bound this model's holds must be, or None."""
    dated = _known.get(account, {}).get(model.name)
    return dated.correction if dated and dated.correction != _NONE and now < dated.revised_at + LAPSES_AFTER_S else None


async def revise_correction(store: Store, account: Account, model: Model, *, needed: Correction, now: float) -> None:
    """Let the correction fade by one bill, but not below what that bill `needed`: here, and in the store."""
    current = correction_for(account, model, now) or _NONE
    _known.setdefault(account, {})[model.name] = _Dated(needed.merged(current.faded()), now)

    def change(stored: dict[str, Any] | None) -> dict[str, Any] | None:
        was, revised_at = _read(stored, now)
        revised = needed.merged(was.faded()) if now < revised_at + LAPSES_AFTER_S else needed
        return (document := revised.to_json()) and document | {"revised_at": now}

    if store.durable:
        await store.update_document(correction_key(model.name), change)


async def load_corrections(store: Store, models: Sequence[tuple[Account, Model]], now: float) -> None:
    """Take over what the processes on this store have learned of these models."""
    if store.durable:
        documents = await store.get_documents(*(correction_key(model.name) for _, model in models))
        for (account, model), stored in zip(models, documents, strict=True):
            if stored or account in _known:
                _known.setdefault(account, {})[model.name] = _read(stored, now)


def _read(stored: dict[str, Any] | None, now: float) -> _Dated:
    return _Dated(Correction.from_json(stored), (stored or {}).get("revised_at", now))
