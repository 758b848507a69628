"""What the commands show on standard error while they work."""

import os
import sys
import threading
import time
from typing import Self

from tpu_discovery._cli import terminal

_REDRAW = 0.25  # seconds


class Progress:
    """On a terminal the step is one line with a running clock. Elsewhere each step is a line."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._step = ""
        self._live = bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if self._live:
            self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        with self._lock:
            self._erase()
            self._step = ""

    def step(self, words: str) -> None:
        with self._lock:
            before, self._step = self._step, words
            if self._live:
                self._draw()
            elif words != before:
                terminal.tell(self._line())

    def tell(self, message: str) -> None:
        """A line that stays."""
        with self._lock:
            self._erase()
            terminal.tell(message)

    def warn(self, message: str) -> None:
        self.tell(f"warning: {message}")

    def _tick(self) -> None:
        while not self._over.wait(_REDRAW):
            with self._lock:
                self._draw()

    def _draw(self) -> None:
        if self._step:
            terminal.redraw(self._line())

    def _erase(self) -> None:
        if self._live and self._step:
            terminal.redraw("")

    def _line(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} {self._step}"
