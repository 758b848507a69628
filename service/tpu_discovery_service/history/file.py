"""Keeps the history's file usable: opens it, follows it if it is replaced, and sets it aside if damaged."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ..refresh.disk import Disk
from .database import FILE_NAME, Database, OtherFormat

_log = logging.getLogger(__name__)

_ERRORS = (sqlite3.Error, OSError, OtherFormat, msgspec.DecodeError, UnicodeError)
HUNG_AFTER = 5.0  # seconds without progress; longer than SQLite waits for another replica's lock
_SLOW_FAILURE = 0.5  # seconds


class HistoryUnavailable(Exception):
    """The database cannot be used. The message gives the cause and the fix."""


class HistoryFile:
    """Lends one connection to one thread at a time. No thread that borrows it waits for a hung disk."""

    def __init__(
        self,
        folder: Path | None,
        origins: Collection[str],
        on_open: Callable[[Database], None],
        on_failure: Callable[[bool], None],
    ) -> None:
        """With no folder, the database is kept in memory.

        `on_open` runs on the disk's thread. `on_failure` is told whether it was damage.
        """
        self.failure: str | None = None
        """The last error, until a write works."""
        self.slow = False
        """Whether that error was long in coming, as with a lock or a hung disk."""
        self._path = folder and folder / FILE_NAME
        self._origins = origins
        self._on_open = on_open
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._disk = Disk(HUNG_AFTER)
        # Only the disk's thread uses these.
        self._database: Database | None = None
        self._prepared = False

    @contextmanager
    def connected(self, *, patient: bool = False) -> Iterator[Database]:
        """Yield the database. Its errors, in the block too, come out as HistoryUnavailable.

        After a slow failure, only a `patient` caller tries again, so that requests do not queue behind it.
        """
        self._check(patient)
        with self._lock:
            self._check(patient)
            began = time.monotonic()
            try:
                yield self._disk.call(self._current)
            except _ERRORS as error:
                self.slow = isinstance(error, TimeoutError) or time.monotonic() > began + _SLOW_FAILURE
                raise self._fail(error) from error

    def note_written(self) -> None:
        if self.failure:
            _log.info("The history is saved again", extra={"fields": {"event": "history_recovered"}})
        self.failure, self.slow = None, False

    def close(self) -> None:
        with self._lock, suppress(TimeoutError):
            self._disk.call(self._close)
        self._disk.close()

    def _check(self, patient: bool) -> None:
        if (failure := self.failure) and self.slow and not patient:
            raise HistoryUnavailable(failure)

    def _current(self) -> Database:
        if self._database and self._prepared and not self._database.moved:
            return self._database
        self._close()
        database = self._database = Database(self._path, self._origins, self._disk)
        database.prepare()
        self._on_open(database)
        self._prepared = True
        return database

    def _close(self) -> None:
        if self._database:
            self._database.sql.close()
        self._database, self._prepared = None, False

    def _fail(self, error: Exception) -> HistoryUnavailable:
        fix = "Check the space and permissions of --state-dir."
        with suppress(OSError):  # the disk may hang now
            if isinstance(error, TimeoutError):
                fix = "Check the mount of --state-dir."
            elif isinstance(error, OtherFormat):
                fix = "Upgrade, or give another --state-dir."
            elif _is_damage(error):
                fix = self._disk.call(self._set_aside)
            elif self._path:  # a connection that SQLite opened read-only stays so
                self._disk.call(self._close)
        message = f"The history in {self._path} cannot be used: {error}. {fix}"
        if message != self.failure:
            _log.warning("%s", message, extra={"fields": {"event": "history_failed"}})
        self.failure = message
        self._on_failure(_is_damage(error))
        return HistoryUnavailable(message)

    def _set_aside(self) -> str:
        """Rename a damaged file, unless another replica has. The next use begins a new one."""
        moved = self._database is None or self._database.moved
        self._close()
        if moved or not self._path:
            return "A new file is begun."
        aside = self._path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}")
        try:
            self._path.rename(aside)
        except OSError as error:
            return f"It cannot be set aside ({error.strerror}). Move it away."
        return f"It is kept as {aside.name}, and a new file is begun."


def _is_damage(error: Exception) -> bool:
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return isinstance(error, msgspec.DecodeError)  # a row that does not parse
