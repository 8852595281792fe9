"""A `Meter` over HTTP: the providers' own endpoints, behind this server's tokens, budgets and keys."""

from symloop.server.gateway.gateway import Gateway
from symloop.server.gateway.upstreams import ProviderAccess

__all__ = ["Gateway", "ProviderAccess"]
