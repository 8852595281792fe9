"""Finding a database's format, and running the migrations that it lacks.

A backend calls `migrate` inside one transaction that keeps every other writer out. So a migration happens once however
many processes start together, and a process that is killed halfway leaves the old format as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from symloop.errors import StoreError
from symloop.store.backends.sql import Connection
from symloop.store.rows import FORMAT

Migrations = Mapping[int, Callable[[Connection], None]]
"""Each step, by the format that it leads to."""


def stored_format(connection: Connection, where: str) -> int:
    """The format of a database that has symloop's tables. Raises `StoreError` if this version does not know it."""
    ((found,),) = connection.run("SELECT max(version) FROM symloop_schema")
    if found not in range(1, FORMAT + 1):
        raise StoreError(
            f"The store at {where} has schema version {found!r}, and this symloop knows those up to {FORMAT}. "
            "Nothing was changed. Upgrade symloop."
        )
    return int(found)


def migrate(connection: Connection, migrations: Migrations, found: int) -> None:
    """Bring a database from the format `found`, which is 0 if it has no tables, to the current one."""
    for target in range(found + 1, FORMAT + 1):
        migrations[target](connection)
        connection.run("UPDATE symloop_schema SET version = ?", target)


def old_writer_error(where: str, found: int) -> StoreError:
    """The refusal to migrate under a process that could then no longer settle its calls."""
    return StoreError(
        f"The store at {where} must be upgraded from format {found} to {FORMAT}, but an older symloop is still "
        "writing to it. Stop every process that runs the older version, and try again. Nothing was changed."
    )
