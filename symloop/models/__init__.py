"""What each model allows and charges, as data."""

from symloop.models.catalog import Model, find_model, register_model
from symloop.models.prices import Prices, Rates
from symloop.models.rules import BlockKind, Rules, ttl_seconds

__all__ = ["BlockKind", "Model", "Prices", "Rates", "Rules", "find_model", "register_model", "ttl_seconds"]
