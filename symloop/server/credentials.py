"""Who is calling: the admin, by a key, or a user, by a signed token."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import os
import secrets
import tempfile
import time
from base64 import urlsafe_b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt
from cachetools import TTLCache

from symloop.conversation import MAX_ID_CHARS
from symloop.errors import ConfigError
from symloop.logs import log
from symloop.server.problems import Problem
from symloop.store import Keys

ADMIN_KEY_VARIABLE = "SYMLOOP_ADMIN_KEY"
TOKEN_SECRET_VARIABLE = "SYMLOOP_TOKEN_SECRET"
MIN_SECRET_CHARS = 32
OUR_NAME = "symloop"
CLOCK_SKEW_S = 60
"""How far the clock of a token's issuer may be ahead of ours."""

# HMAC is left out: with it, anyone could sign a token using the provider's public key as the secret.
_PUBLIC_KEY_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_REQUIRED_CLAIMS = ["exp", "iss", "aud", "sub"]
_EXPIRED = "The token has expired. Ask for a new one."


class User(NamedTuple):
    """The person behind a valid token."""

    id: str
    """`subject`, or `tenant/subject`. This is the library's `user`."""
    tenant: str | None

    @property
    def tags(self) -> dict[str, str]:
        """The tags of the user's calls, for reports and for `Budget(per="tenant")`."""
        return {} if self.tenant is None else {"tenant": self.tenant}

    @classmethod
    def of(cls, subject: object, tenant: object = None) -> User:
        """The user that a token's subject and tenant claims name."""
        names = [subject] if tenant is None else [tenant, subject]
        # Escaped, so that no subject can pose as a tenant's user.
        parts = [str(name).replace("%", "%25").replace("/", "%2F") for name in names]
        user_id = "/".join(parts)
        is_named = all(parts) and all(type(name) in (str, int) for name in names)
        if not (is_named and len(user_id) <= MAX_ID_CHARS and user_id.isprintable()):
            raise ConfigError(f"A user and a tenant must be printable text, of {MAX_ID_CHARS} characters in all.")
        return cls(user_id, None if tenant is None else str(tenant))


class Token(NamedTuple):
    """What a token with a valid signature says."""

    user: User
    issued_at: float
    """Zero if it does not say."""
    expires_at: float


class IdentityProvider(NamedTuple):
    """An OpenID Connect provider: where its public keys are, and what its tokens must say."""

    jwks_url: str
    issuer: str
    audience: str
    tenant_claim: str = "tenant"


class Credentials:
    """Checks the admin key and users' tokens.

    With an identity provider, only its tokens are accepted. Without one, only those of `issue_token` are.
    """

    def __init__(self, provider: IdentityProvider | None = None) -> None:
        self._admin_key = _secret(ADMIN_KEY_VARIABLE, "admin-key").encode()
        self.admin_key_source = (
            ADMIN_KEY_VARIABLE if _from_environment(ADMIN_KEY_VARIABLE) else str(Keys().folder / "admin-key")
        )
        self._provider = provider or IdentityProvider("", OUR_NAME, OUR_NAME)
        self._keys = _key_client(provider) if provider else _token_key()
        # Checking a signature takes longer than the rest of a request, so the result is cached. Tokens signed with a
        # key that the provider has withdrawn therefore work for up to a minute more.
        self._verified: TTLCache[bytes, Token] = TTLCache(maxsize=4096, ttl=60)

    def is_admin(self, key: str) -> bool:
        """Whether this is the admin key."""
        return hmac.compare_digest(key.encode("latin-1"), self._admin_key)  # The bytes that were in the header.

    async def verify(self, token: str) -> Token:
        """What the token says, or a 401 that says what is wrong with it."""
        digest = hashlib.sha256(token.encode()).digest()
        if (verified := self._verified.get(digest)) is None:
            verified = self._verified[digest] = await self._read(token)
        if verified.expires_at <= time.time():
            raise Problem(401, _EXPIRED)
        return verified

    async def _read(self, token: str) -> Token:
        try:
            claims = await self._claims(token)
            user = User.of(claims["sub"], claims.get(self._provider.tenant_claim))
            issued_at = float(claims.get("iat") or claims.get("nbf") or 0)
            return Token(user=user, issued_at=issued_at, expires_at=float(claims["exp"]))
        except (jwt.PyJWKClientConnectionError, jwt.PyJWKSetError, json.JSONDecodeError) as error:
            log("warning", "jwks_unreachable", error=str(error))
            raise Problem(503, "The server cannot get its identity provider's keys.", retry=True) from error
        except jwt.ExpiredSignatureError as error:
            raise Problem(401, _EXPIRED) from error
        except jwt.ImmatureSignatureError as error:
            raise Problem(401, "The token is not valid yet. Check the clocks of its issuer and the server.") from error
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            raise Problem(401, "The token is not valid here. Ask for a new one.") from error

    async def _claims(self, token: str) -> dict[str, Any]:
        key, algorithms = self._keys, ["HS256"]
        if isinstance(key, jwt.PyJWKClient):
            key, algorithms = await asyncio.to_thread(key.get_signing_key_from_jwt, token), _PUBLIC_KEY_ALGORITHMS
        return jwt.decode(
            token,
            key,
            algorithms,
            issuer=self._provider.issuer,
            audience=self._provider.audience,
            leeway=CLOCK_SKEW_S,
            options={"require": _REQUIRED_CLAIMS, "verify_iat": False},
        )


def issue_token(subject: str, *, tenant: str | None = None, days: float = 30) -> str:
    """Sign a token for a user, with the secret that the servers of this installation share."""
    User.of(subject, tenant)
    now = time.time()  # Not rounded, so that a token made just after a revocation counts.
    claims = {"iss": OUR_NAME, "aud": OUR_NAME, "sub": subject, "iat": now, "exp": int(now + days * 86400)}
    return jwt.encode(claims | ({} if tenant is None else {"tenant": tenant}), _token_key(), "HS256")


def _key_client(provider: IdentityProvider) -> jwt.PyJWKClient:
    url = urlsplit(provider.jwks_url)
    if url.scheme != "https" and not (url.scheme == "http" and url.hostname in ("127.0.0.1", "::1", "localhost")):
        raise ConfigError(f"The JWKS URL {provider.jwks_url!r} must use https, since its keys decide who gets in.")
    if not (provider.issuer and provider.audience):
        raise ConfigError("With a JWKS, give --issuer and --audience too, or tokens for other services would pass.")
    return jwt.PyJWKClient(provider.jwks_url, timeout=5)


def _token_key() -> jwt.PyJWK:
    secret = _secret(TOKEN_SECRET_VARIABLE, "token-secret")
    if len(secret) < MIN_SECRET_CHARS:
        raise ConfigError(
            f"The token secret has {len(secret)} characters, and needs {MIN_SECRET_CHARS}. "
            f"Set {TOKEN_SECRET_VARIABLE} to the output of `openssl rand -hex 32`."
        )
    return jwt.PyJWK({"kty": "oct", "k": urlsafe_b64encode(secret.encode()).decode()}, "HS256")


def _from_environment(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _secret(variable: str, file_name: str) -> str:
    """The variable's value, or else that of a file which is made on first use."""
    if secret := _from_environment(variable):
        return secret
    path = Keys().folder / file_name
    try:
        if not path.exists():
            _make_secret(path)
        secret = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ConfigError(f"{path} cannot be used: {error.strerror}. Set {variable} instead.") from error
    if not (secret and secret.isascii() and secret.isprintable()):
        raise ConfigError(f"{path} must contain one line of ASCII, saved as UTF-8. Delete it to have a new one made.")
    return secret


def _make_secret(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Mode 0600.
        print(secrets.token_hex(32), file=draft, flush=True)
        with suppress(FileExistsError):  # Another process made one first, and we use that.
            os.link(draft.name, path)
