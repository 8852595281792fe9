"""The providers' cheaper tiers: batches, background windows and flex."""

from symloop.simulator.tiers.endpoints import TierEndpoints
from symloop.simulator.tiers.queue import Batch, Queued, Tiers

__all__ = ["Batch", "Queued", "TierEndpoints", "Tiers"]
