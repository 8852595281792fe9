"""What each account's bills have shown about a model's worst case, kept for this process and shared in the store."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from symloop.budget.correction import Correction, correction_key
from symloop.models import Model
from symloop.providers.base import Account
from symloop.store import Store

_known: WeakKeyDictionary[Account, dict[str, Correction]] = WeakKeyDictionary()


def correction_for(account: Account, model: Model) -> Correction | None:
    """How much larger this model's holds must be, or None while no bill has exceeded one."""
    return _known.get(account, {}).get(model.name)


async def add_correction(store: Store, account: Account, model: Model, correction: Correction) -> None:
    """Enlarge this model's later holds, here and in every process on the store."""
    _remember(account, model, correction)
    if store.durable:
        await store.update_document(
            correction_key(model.name), lambda stored: list(correction.merged(Correction(*stored or ())))
        )


async def load_corrections(store: Store, models: Sequence[tuple[Account, Model]]) -> None:
    """Take over what other processes have learned of these models."""
    if store.durable:
        stored = await store.get_documents(*(correction_key(model.name) for _, model in models))
        for (account, model), correction in zip(models, stored, strict=True):
            if correction:
                _remember(account, model, Correction(*correction))


def _remember(account: Account, model: Model, correction: Correction) -> None:
    by_model = _known.setdefault(account, {})
    by_model[model.name] = correction.merged(by_model.get(model.name, Correction()))
