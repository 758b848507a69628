"""What `wait` shows on standard error while it waits."""

from __future__ import annotations

import os
import sys
import threading
import time

from .._errors import DiscoveryError
from . import terminal

_REDRAW = 0.25  # seconds


class Progress:
    """One line that is redrawn on a terminal; elsewhere a line for each change. Silent until `report`."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._state = ""
        self._live = bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        self._over = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def report(self, error: DiscoveryError) -> None:
        before, self._state = self._state, _state_words(error)
        if self._state == before:
            return
        if not self._live:
            terminal.tell(f"waiting {self._elapsed()} {self._state}: {error}")
        elif not before:
            terminal.tell(f"waiting: {error}")  # in full, once: it may say that the name is misspelt
            self._ticker.start()

    def close(self) -> None:
        self._over.set()
        if self._ticker.is_alive():
            self._ticker.join()

    def _tick(self) -> None:
        while not self._over.is_set():
            terminal.redraw(f"waiting {self._elapsed()} {self._state}")
            self._over.wait(_REDRAW)
        terminal.redraw("")

    def _elapsed(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _state_words(error: DiscoveryError) -> str:
    """Such as `not_ready (CREATING)`."""
    upstream = error.problem.get("health" if error.code == "unhealthy" else "state")
    return f"{error.code} ({upstream})" if upstream else error.code
