"""The providers' side of the wire: their protocols, caches and bills, with no key and no network."""

from symloop.simulator.rate_limit import RateLimit
from symloop.simulator.script import Call, Fault, Reply, Request
from symloop.simulator.simulator import Simulator
from symloop.simulator.tiers import Tiers

__all__ = ["Call", "Fault", "RateLimit", "Reply", "Request", "Simulator", "Tiers"]
