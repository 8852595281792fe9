"""The first tables."""

from __future__ import annotations

from symloop.store.backends.sql import Connection


def migrate(connection: Connection) -> None:
    """Make the tables in a database that has none."""
    key, serial, blob, clustered, _ = connection.dialect
    for statement in (
        "CREATE TABLE symloop_schema (version INTEGER NOT NULL)",
        "INSERT INTO symloop_schema VALUES (1)",
        f"CREATE TABLE symloop_entries (position {serial} PRIMARY KEY, body TEXT NOT NULL, signature {blob} NOT NULL)",
        # Values are JSON text, whose integers have no upper limit: 64 bits of picodollars are only $9 million.
        f"CREATE TABLE symloop_rows (key {key} PRIMARY KEY, value TEXT NOT NULL, updated_at FLOAT) {clustered}",
        f"CREATE TABLE symloop_records (uid {key}, position BIGINT, data {blob} NOT NULL, PRIMARY KEY (uid, position))",
    ):
        connection.run(statement)
