"""Signed, hash-chained entries. Each writer has a chain of its own, so writers never wait for one another."""

from __future__ import annotations

import hashlib
import json
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from symloop.store.rows import FORMAT, to_json

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class LedgerEntry(NamedTuple):
    """One entry of the ledger. docs/ledger.md lists its fields."""

    position: int
    body: str
    """JSON, in the exact bytes that were signed."""
    signature: bytes

    @property
    def fields(self) -> dict[str, Any]:
        """The body, parsed."""
        fields: dict[str, Any] = json.loads(self.body)
        return fields

    def to_json(self) -> dict[str, Any]:
        """The entry as an export has it, from which anyone can check its signature."""
        return {"position": self.position, "body": self.body, "signature": self.signature.hex()}


def link(body: bytes, signature: bytes) -> str:
    """What the next entry gives as `prev`. It covers the signature, so a chain's last entry vouches for them all."""
    return hashlib.sha256(body + signature).hexdigest()


def public_key(private: Ed25519PrivateKey) -> str:
    """The public half of a key, as 64 hex digits."""
    return private.public_key().public_bytes_raw().hex()


class Chain:
    """The entries that one writer signs with one key. Each names the hash of the one before."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self.key = key
        self._id = os.urandom(8).hex()
        self._length = 0
        self._prev = public_key(key)  # The first entry names the key that signs the chain.

    def sign(self, entry: dict[str, Any], now: float, position: int | None = None) -> tuple[str, bytes]:
        """Make `entry` the chain's next, and return its body and signature."""
        place = {"chain": self._id, "seq": self._length + 1, "prev": self._prev, "at_ms": int(now * 1000)}
        if position:
            place["position"] = position
        body = to_json({**place, "v": FORMAT, **entry})
        signed = body.encode()
        signature = self.key.sign(signed)
        self._length += 1
        self._prev = link(signed, signature)
        return body, signature
