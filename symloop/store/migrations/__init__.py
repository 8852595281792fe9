"""The store's formats, as the steps from each to the next. A new store goes through them all.

To add a format, raise `FORMAT` in rows.py and add its step here. backends/schema.py runs the steps.
"""

from symloop.store.backends.schema import Migrations
from symloop.store.migrations import to_format_1, to_format_2

MIGRATIONS: Migrations = {1: to_format_1.migrate, 2: to_format_2.migrate}
