"""The providers' side of the wire: their protocols, caches and bills, with no key and no network."""

from symloop.simulator.script import Call, Fault, Reply, Request
from symloop.simulator.simulator import Simulator

__all__ = ["Call", "Fault", "Reply", "Request", "Simulator"]
