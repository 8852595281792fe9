"""Our own tokens, an identity provider's, and the secrets that a new installation makes."""

import json
import stat
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

from symloop import ConfigError
from symloop.cli import main
from symloop.server import Credentials, IdentityProvider
from tests.server.kit import SECRETS, SETTINGS, in_process, token_of

pytestmark = pytest.mark.filterwarnings("ignore:Passing a key that is not")

OUR_SECRET, PUBLISHED_SECRET = SECRETS["SYMLOOP_TOKEN_SECRET"], "\0" * 33
RSA_KEY = rsa.generate_private_key(65537, 2048)
EC_KEY, STRANGERS_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
JWKS = {
    "keys": [
        RSAAlgorithm.to_jwk(RSA_KEY.public_key(), as_dict=True) | {"kid": "rsa", "alg": "RS256"},
        ECAlgorithm.to_jwk(EC_KEY.public_key(), as_dict=True) | {"kid": "ec"},
        {"kty": "oct", "kid": "hmac", "k": "A" * 44},
    ]
}
BAD_CLAIMS = [
    {"exp": 1},
    {"nbf": 2**33},
    {"iss": "other"},
    {"aud": "other"},
    {"sub": ""},
    {"sub": "a\nb"},
    {"tenant": ["a", "b"]},
    *({name: None} for name in ("exp", "iss", "aud", "sub")),
]


def signed(key, algorithm, kid="", **changes):
    claims = {"iss": "symloop", "aud": "symloop", "sub": "ann", "exp": int(time.time()) + 600} | changes
    return jwt.encode({name: each for name, each in claims.items() if each is not None}, key, algorithm, {"kid": kid})


async def user_of(site, token):
    """The user whom the server takes the token for, or else its status."""
    response = await site.get(SETTINGS, headers={"authorization": f"Bearer {token}"})
    return response.json()["user"] if response.is_success else response.status_code


@pytest.fixture
def jwks():
    class Keys(BaseHTTPRequestHandler):
        status, body, fetches = 200, json.dumps(JWKS), 0

        def do_GET(self):
            Keys.fetches += 1
            self.send_response(self.status)
            self.end_headers()
            self.wfile.write(self.body.encode())

    with HTTPServer(("127.0.0.1", 0), Keys) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        Keys.url = f"http://127.0.0.1:{listener.server_port}/keys"
        yield Keys
        listener.shutdown()


async def test_our_tokens_need_our_signature_and_every_claim(site):
    assert await user_of(site, signed(OUR_SECRET, "HS256", tenant="acme")) == "acme/ann"
    for changes in BAD_CLAIMS:
        assert await user_of(site, signed(OUR_SECRET, "HS256", **changes)) == 401, changes
    for token in (signed("t" * 32, "HS256"), signed(None, "none"), signed(EC_KEY, "ES256"), "a.b.c"):
        assert await user_of(site, token) == 401


async def test_a_token_that_was_accepted_still_expires(site, monkeypatch):
    token, later = signed(OUR_SECRET, "HS256"), time.time() + 601
    assert await user_of(site, token) == "ann"
    monkeypatch.setattr(time, "time", lambda: later)
    assert await user_of(site, token) == 401


async def test_the_issuers_clock_may_be_a_minute_ahead_but_expiry_is_exact(site):
    now = int(time.time())
    assert await user_of(site, signed(OUR_SECRET, "HS256", nbf=now + 50, iat=now + 50)) == "ann"
    for changes, reason in (({"nbf": now + 300}, "not valid yet"), ({"exp": now - 1}, "has expired")):
        response = await site.get(SETTINGS, headers={"x-api-key": signed(OUR_SECRET, "HS256", **changes)})
        assert response.status_code == 401 and reason in response.text


async def test_with_a_jwks_only_its_public_keys_count(sim, jwks):
    provider = IdentityProvider(jwks.url, "symloop", "symloop")
    async with in_process(sim, credentials=Credentials(provider)) as site:
        assert await user_of(site, signed(RSA_KEY, "RS256", "rsa")) == "ann"
        assert await user_of(site, signed(EC_KEY, "ES256", "ec", tenant="acme")) == "acme/ann"
        for changes in BAD_CLAIMS:
            assert await user_of(site, signed(EC_KEY, "ES256", "ec", **changes)) == 401, changes
        for token in (
            token_of("ann"),
            signed(STRANGERS_KEY, "ES256", "ec"),
            signed(STRANGERS_KEY, "ES256", "unknown"),
            signed(RSA_KEY, "RS512", "rsa"),
            signed(None, "none", "rsa"),
            signed(OUR_SECRET, "HS256", "rsa"),
            signed(PUBLISHED_SECRET, "HS256", "hmac"),
            signed(EC_KEY, "ES256", "hmac"),
        ):
            assert await user_of(site, token) == 401
    assert jwks.fetches == 1


@pytest.mark.parametrize(("status", "body"), [(500, ""), (200, "<html>"), (200, "{}")])
async def test_a_jwks_that_is_down_is_a_503_until_it_is_back(sim, jwks, status, body):
    token = signed(EC_KEY, "ES256", "ec", org="acme")
    async with in_process(
        sim, credentials=Credentials(IdentityProvider(jwks.url, "symloop", "symloop", "org"))
    ) as site:
        jwks.status, jwks.body = status, body
        assert await user_of(site, token) == 503
        jwks.status, jwks.body = 200, json.dumps(JWKS)
        assert await user_of(site, token) == "acme/ann"


def test_unsafe_settings_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="https"):
        Credentials(IdentityProvider("http://keys.invalid", "issuer", "audience"))
    with pytest.raises(ConfigError, match="--audience"):
        Credentials(IdentityProvider("https://keys.invalid", "issuer", ""))
    monkeypatch.setenv("SYMLOOP_TOKEN_SECRET", "short")
    with pytest.raises(ConfigError, match="needs 32"):
        Credentials()


async def test_a_new_installation_makes_private_secrets_that_the_token_command_shares(
    sim, monkeypatch, capsys, tmp_path
):
    for name in SECRETS:
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("SYMLOOP_KEY_DIR", str(folder := tmp_path / "keys"))
    with pytest.raises(SystemExit):
        main(["token", "ann", "--tenant", "acme"])
    async with in_process(sim) as site:
        assert await user_of(site, capsys.readouterr().out.strip()) == "acme/ann"
        keys = (folder / "admin-key").read_text().strip(), ""
        assert [(await site.get("/metrics", headers={"x-admin-key": key})).status_code for key in keys] == [200, 403]
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == {"admin-key": 0o600, "token-secret": 0o600}
