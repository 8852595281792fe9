"""Agents over HTTP. It needs the extra `symloop[server]`."""

from symloop.server.app import create_app
from symloop.server.credentials import Credentials, IdentityProvider
from symloop.server.gateway import Gateway, ProviderAccess

__all__ = ["Credentials", "Gateway", "IdentityProvider", "ProviderAccess", "create_app"]
