"""How the processes that share an SQLite file tell whether each other are alive.

Each writer locks a file of its own in a folder beside the database. The system frees that lock when the process ends,
and not before.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from symloop.budget.pot_keys import escape

# A process that closes any handle on a file loses its lock on it, so it must never probe the files of its own.
_own_writers: dict[str, int] = {}


class WriterFiles:
    """The folder of one database, as one writer uses it."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._ours: tuple[int, Path] | None = None

    def announce(self, writer: str) -> None:
        """Lock this writer's file, unless that is done already."""
        if self._ours:
            return
        folder = self._folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in folder.iterdir():  # Probing removes the files that dead writers left.
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - 60:  # A newer file may be about to be locked.
                    _is_locked(path)
        descriptor = os.open(folder / writer, os.O_RDWR | os.O_CREAT, 0o600)
        _own_writers[writer] = os.getpid()
        try:
            _lock(descriptor)
        except OSError:
            os.close(descriptor)
            raise
        self._ours = (descriptor, folder / writer)

    def withdraw(self) -> None:
        """Unlock and remove this writer's file."""
        if self._ours:
            (descriptor, path), self._ours = self._ours, None
            del _own_writers[path.name]
            os.close(descriptor)
            with suppress(OSError):
                path.unlink()

    def is_alive(self, writer: str) -> bool:
        """Whether this writer's process is running."""
        return _is_locked(self._folder() / escape(writer))

    def any_alive(self) -> bool:
        """Whether any writer's process is running."""
        return any(map(_is_locked, self._folder().glob("*")))

    def _folder(self) -> Path:
        return Path(f"{self._database.resolve()}-writers")


def _is_locked(path: Path) -> bool:
    """Whether a writer's file is locked. One that is not has served its purpose, and is removed."""
    if _own_writers.get(path.name) == os.getpid():
        return True
    try:
        with path.open("r+b") as file:
            _lock(file.fileno())
    except FileNotFoundError:
        return False
    except OSError:
        return True
    with suppress(OSError):
        path.unlink()
    return False


def _lock(descriptor: int) -> None:
    """Lock a file, or raise OSError if another process has. A forked child does not inherit the lock."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
