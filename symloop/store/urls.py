"""From what the user wrote to the store that it names."""

from __future__ import annotations

import os
import re

from symloop.errors import ConfigError
from symloop.store.base import MemoryStore, Store

_stores: dict[str, Store] = {}


def open_store(spec: str | Store) -> Store:
    """The process's one store for a URL. Nothing is read or written until it is used."""
    if isinstance(spec, Store):
        return spec
    url = spec.strip() if isinstance(spec, str) else ""
    if url.startswith("sqlite:///"):
        url = f"sqlite:///{_sqlite_path(url.removeprefix('sqlite:///'))}"
    return _stores.get(url) or _stores.setdefault(url, _new_store(url, spec))


def _new_store(url: str, spec: object) -> Store:
    if url == "memory":
        return MemoryStore()
    from symloop.store.migrations import MIGRATIONS

    if url.startswith("sqlite:///"):
        from symloop.store.backends.sqlite import SQLiteBackend

        path = url.removeprefix("sqlite:///")
        # `sqlite:///var/x.db` is a relative path. Making ./var would give each working folder a budget of its own.
        is_absolute = str(spec).strip().startswith(("sqlite:////", "sqlite:///~", url))
        return Store(SQLiteBackend(path, migrations=MIGRATIONS, make_folder=is_absolute))
    if url.startswith(("postgresql://", "postgres://")):
        try:
            from symloop.store.backends.postgres import PostgresBackend
        except ImportError as error:
            raise ConfigError("A PostgreSQL store needs psycopg. Run `pip install 'symloop[postgres]'`.") from error
        return Store(PostgresBackend(url, migrations=MIGRATIONS))
    # Anything after the first word may be a password.
    shown = re.sub(r"(?s)([:=@]/*).+", r"\1...", str(spec))
    raise ConfigError(f'store={shown!r:.80} is not known. Use "sqlite:///PATH", "postgresql://..." or "memory".')


def _sqlite_path(path: str) -> str:
    if path in ("", ":memory:") or "?" in path:
        raise ConfigError(
            f'"sqlite:///{path.partition("?")[0]}" must be the path of a file, with no options. '
            'Write "sqlite:///ledger.db", or "memory" to keep no file.'
        )
    return os.path.abspath(os.path.expanduser(re.sub("^/+", "/", path)))
