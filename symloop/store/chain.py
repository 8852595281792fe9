"""Signed, hash-chained entries. Each writer has a chain of its own, so writers never wait for one another."""

from __future__ import annotations

import hashlib
import json
import os
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class LedgerEntry(NamedTuple):
    position: int
    body: str
    """JSON, in the exact bytes that were signed."""
    signature: bytes

    @property
    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self.body)
        return fields

    def to_json(self) -> dict[str, Any]:
        return {"position": self.position, "body": self.body, "signature": self.signature.hex()}


def link(body: bytes, signature: bytes) -> str:
    """What the next entry gives as `prev`. It covers the signature, so a chain's last entry vouches for them all."""
    return hashlib.sha256(body + signature).hexdigest()


def public_key(private: Ed25519PrivateKey) -> str:
    return private.public_key().public_bytes_raw().hex()


class Chain:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self.key = key
        self._id = os.urandom(8).hex()
        self._length = 0
        self._prev = public_key(key)  # The first entry names the key that signs the chain.

    def sign(self, entry: dict[str, Any], now: float, position: int | None = None) -> tuple[str, bytes]:
        place = f'"chain":"{self._id}","seq":{self._length + 1},"prev":"{self._prev}","at_ms":{int(now * 1000)}'
        place += f',"position":{position}' if position else ""
        body = f"{{{place},{to_json(entry)[1:]}"
        signed = body.encode()
        signature = self.key.sign(signed)
        self._length += 1
        self._prev = link(signed, signature)
        return body, signature
