"""The key that signs the ledger and the public keys that an audit trusts. Neither is ever in the database."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from symloop.errors import ConfigError, StoreError
from symloop.store.signing.chain import public_key

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY_VARIABLE = "SYMLOOP_SIGNING_KEY"
FOLDER_VARIABLE = "SYMLOOP_KEY_DIR"
_KEY = re.compile(r"[0-9a-fA-F]{64}")


class Keys:
    """A host's keys: `signing-key` and `trusted-keys` in one folder, unless the environment gives the first."""

    def __init__(self, folder: str | Path | None = None) -> None:
        import platformdirs

        folder = folder or os.environ.get(FOLDER_VARIABLE) or platformdirs.user_config_dir("symloop")
        self.folder = Path(folder).expanduser().absolute()
        self.private_path = self.folder / "signing-key"
        self.trusted_path = self.folder / "trusted-keys"
        self._from_environment = os.environ.get(KEY_VARIABLE)

    def private(self) -> Ed25519PrivateKey:
        """The signing key, which is made on first use."""
        try:
            if not self._from_environment and not self.private_path.exists():
                self._make(replace=False)
            if self._from_environment:
                return _parse_private(self._from_environment, KEY_VARIABLE)
            return _parse_private(_read(self.private_path), str(self.private_path))
        except OSError as error:
            raise self._unusable(error) from error

    def public(self) -> str:
        """The public half of the signing key."""
        return public_key(self.private())

    def trusted(self) -> set[str]:
        """The keys in `trusted-keys`, and that of the environment's signing key."""
        keys = read_public_keys(self.trusted_path) if self.trusted_path.exists() else set()
        return keys | {self.public()} if self._from_environment else keys

    def rotate(self) -> str:
        """Replace the signing key, and return the new public key. The old one stays trusted."""
        if self._from_environment:
            raise ConfigError(
                f"The signing key comes from {KEY_VARIABLE}. To rotate it, add its public key ({self.public()}) "
                f"to {self.trusted_path} and give the variable a new value."
            )
        try:
            self._make(replace=True)
        except OSError as error:
            raise self._unusable(error) from error
        return self.public()

    def _make(self, replace: bool) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = new_key()
        # Trusted before it can sign, so that a crash leaves no entry that cannot be verified.
        _append(os.open(self.trusted_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), f"\n{public_key(key)}\n")
        descriptor, draft = tempfile.mkstemp(dir=self.folder)
        _append(descriptor, f"{key.private_bytes_raw().hex()}\n")
        if replace:
            os.replace(draft, self.private_path)
            return
        with suppress(FileExistsError):  # Another process made one first, and we use that.
            os.link(draft, self.private_path)
        os.unlink(draft)

    def _unusable(self, error: OSError) -> StoreError:
        return StoreError(
            f"The ledger's signing key cannot be kept in {self.folder}: {error.strerror}. Set {FOLDER_VARIABLE} to "
            f"a folder that you can write, or {KEY_VARIABLE} to the output of `openssl rand -hex 32`."
        )


def new_key() -> Ed25519PrivateKey:
    """A random signing key."""
    return _parse_private(os.urandom(32).hex(), "A new key")


def read_public_keys(path: str | Path) -> set[str]:
    """The keys in a file that has one a line. `#` starts a comment."""
    try:
        lines = [line.partition("#")[0].strip() for line in _read(Path(path)).splitlines()]
    except OSError as error:
        raise ConfigError(f"The public keys in {path} cannot be read: {error.strerror}.") from error
    return {parse_public_key(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line}


def parse_public_key(text: str, where: str) -> str:
    """A public key in its one spelling. `where` names its source in the error."""
    if not _KEY.fullmatch(text):
        raise ConfigError(f"{where} is not a public key. Write each as 64 hex digits, and save files as UTF-8.")
    return text.lower()


def _parse_private(text: str, where: str) -> Ed25519PrivateKey:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not _KEY.fullmatch(text.strip()):
        raise ConfigError(f"{where} is not a signing key. It must be 64 hex digits, as from `openssl rand -hex 32`.")
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(text.strip()))


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace")


def _append(descriptor: int, text: str) -> None:
    with open(descriptor, "ab", buffering=0) as file:
        file.write(text.encode())
        os.fsync(descriptor)
