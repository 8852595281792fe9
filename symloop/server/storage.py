"""How much each user may keep in the store, and for how long."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from symloop.conversation import Sessions
from symloop.errors import ConfigError, StoreError
from symloop.logs import log
from symloop.server.problems import Problem
from symloop.store import Store

DEFAULT_QUOTA_MIB = 256
SWEEP_EVERY_S = 3600


class Storage:
    """A server's storage quota and retention period."""

    def __init__(self, store: Store, *, quota_mib: float, retention_days: float | None) -> None:
        for name, value in (("storage_quota_mib", quota_mib), ("retention_days", retention_days)):
            if not (type(value) in (int, float) and 0 < (value or 0) < math.inf) and (name, value) != (
                "retention_days",
                None,
            ):
                raise ConfigError(f"{name}={value!r} must be a number above zero.")
        self._store = store
        self.quota_bytes = int(quota_mib * 2**20)
        self.retention_days = retention_days

    async def check_room(self, user: str, size: int) -> None:
        """Raise a 413 unless the user may store this many more bytes."""
        used = await self._store.stored_bytes(user)
        if used + size > self.quota_bytes:
            raise Problem(
                413,
                f"Your stored conversations take {used / 2**20:,.1f} MiB, this request would add {size / 2**20:,.1f}, "
                f"and your quota is {self.quota_bytes / 2**20:,.1f}. Delete some of them.",
                details={"used_bytes": used, "needed_bytes": size, "quota_bytes": self.quota_bytes},
            )

    @asynccontextmanager
    async def expiring_sessions(self) -> AsyncIterator[None]:
        """While the block runs, delete the sessions that are past the retention period: at once, and then hourly."""
        task = asyncio.create_task(self._sweep_until_cancelled())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _sweep_until_cancelled(self) -> None:
        while self.retention_days is not None:
            try:
                if deleted := await Sessions(self._store).delete_older_than(self.retention_days * 86400):
                    log("info", "sessions_expired", count=deleted)
            except StoreError as error:
                log("warning", "retention_failed", error=str(error))
            await asyncio.sleep(SWEEP_EVERY_S)
