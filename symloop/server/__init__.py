"""Agents over HTTP. It needs the extra `symloop[server]`."""

from symloop.server.app import create_app
from symloop.server.credentials import Credentials, IdentityProvider

__all__ = ["Credentials", "IdentityProvider", "create_app"]
