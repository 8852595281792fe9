"""What the gateway sends to a provider. The address comes from the operator and a fixed table, never from a user."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx2
from starlette.requests import Request

from symloop.errors import ConfigError
from symloop.meter.apis import CHAT, MESSAGES, RESPONSES, Api
from symloop.providers import Anthropic, OpenAI
from symloop.server.problems import Problem

PROVIDERS = {"anthropic": Anthropic, "openai": OpenAI}

CONNECTION_HEADERS = rb"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|content-length"
_WITHHELD_HEADERS = re.compile(
    CONNECTION_HEADERS + rb"|host|expect|accept-encoding|content-type"
    # The user's credentials, and whatever would choose another part of the operator's account.
    rb"|authorization|(x-)?api-key|x-admin-key|cookie|idempotency-key"
    rb"|openai-(organization|project)|anthropic-(workspace|user-profile|organization)-id|chatgpt-account-id"
    # Where the request came from, and whatever would make a proxy send it elsewhere.
    rb"|origin|referer|forwarded|x-forwarded-.*|x-real-ip|x-(http-)?method(-override)?|x-(original|rewrite)-url"
)


class Endpoint(NamedTuple):
    """One thing that users may call."""

    api: Api
    path: str
    """Below the provider's base URL."""
    is_free: bool = False


_ENDPOINTS = {
    ("anthropic", "messages"): Endpoint(MESSAGES, "/v1/messages"),
    ("anthropic", "messages/count_tokens"): Endpoint(MESSAGES, "/v1/messages/count_tokens", is_free=True),
    ("openai", "responses"): Endpoint(RESPONSES, "/responses"),
    ("openai", "responses/input_tokens"): Endpoint(RESPONSES, "/responses/input_tokens", is_free=True),
    ("openai", "chat/completions"): Endpoint(CHAT, "/chat/completions"),
}


@dataclass(frozen=True)
class ProviderAccess:
    """The server's key for one provider, and the base URL that the provider's SDK would take."""

    api_key: str = field(repr=False)
    base_url: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", self.base_url):
            raise ConfigError("A provider's base URL must start with http:// or https://, with no user name or query.")
        if not re.fullmatch(r"[!-~]+", self.api_key):
            raise ConfigError("A provider's API key must be ASCII text, with no spaces or line breaks.")


def access_from_environment() -> dict[str, ProviderAccess]:
    """The providers whose keys are in their SDKs' variables."""
    found = {}
    for name, provider in PROVIDERS.items():
        key, url = (os.environ.get(provider.environment_prefix + each, "").strip() for each in ("API_KEY", "BASE_URL"))
        if key:
            found[name] = ProviderAccess(key, url or provider.default_url)
    return found


def find_endpoint(provider: str, method: str, path: str) -> Endpoint:
    """The endpoint at a path below /anthropic or /openai, or a 404. Clients differ on who writes the /v1."""
    if method == "POST" and (found := _ENDPOINTS.get((provider, path.strip("/").removeprefix("v1/")))):
        return found
    served = ", ".join(f"/{provider}/v1/{known}" for owner, known in _ENDPOINTS if owner == provider)
    raise Problem(404, f"The gateway cannot meter {method} {path!r:.100}, so it forwards only POST to {served}.")


def outgoing_request(
    request: Request, content: bytes, *, endpoint: Endpoint, access: ProviderAccess, token: str
) -> httpx2.Request:
    """The user's request, with the server's key in place of the user's `token`."""
    secret, query = token.encode("latin-1"), request.scope["query_string"]
    if secret in query or not re.fullmatch(rb"[!-\"$-~]*", query):
        raise Problem(400, "The query goes on to the provider, so it must be URL-encoded and must not have your token.")
    headers = [
        (name, value)
        for name, value in request.headers.raw
        if not _WITHHELD_HEADERS.fullmatch(name) and secret not in value
    ]
    key = access.api_key.encode()
    headers.append((b"x-api-key", key) if endpoint.api is MESSAGES else (b"authorization", b"Bearer " + key))
    headers += [(b"content-type", b"application/json"), (b"accept-encoding", b"identity")]
    url = access.base_url.rstrip("/") + endpoint.path + (f"?{query.decode()}" if query else "")
    return httpx2.Request("POST", url, headers=headers, content=content)
