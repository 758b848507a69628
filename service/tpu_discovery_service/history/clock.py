"""Notices when the wall clock is set, so that no duration is measured across the step."""

import math
import time
from typing import NamedTuple

# It cannot be set, and it runs while the machine sleeps. On macOS, CLOCK_MONOTONIC does that.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_LEAST_STEP = 1.0  # seconds


class Step(NamedTuple):
    """How far to move the times that were read before the clock was set."""

    seconds: float
    since: float
    """Earlier times may have been right. They move by `earlier`, but not past `limit`."""
    earlier: float = 0
    limit: float = math.inf

    def moved(self, when: float) -> float:
        return when + self.seconds if when >= self.since else min(when + self.earlier, self.limit)


class Clock:
    """Use it from one thread at a time."""

    def __init__(self) -> None:
        self.began, self._offset = _read()
        self._first_began = self.began

    def step_since(self, saved: float, now: float) -> Step:
        """Given the latest time that was saved: the step that brings any out of the future."""
        return Step(self.began - saved if saved > now + _LEAST_STEP else 0, since=now)

    def read(self) -> tuple[float, Step | None]:
        """Return the time, and the step since the last call if there was one."""
        now, offset = _read()
        seconds, self._offset = offset - self._offset, offset
        if abs(seconds) < _LEAST_STEP:
            return now, None
        # The clock may have been ahead only since start-up, so for older times only undo steps forward.
        was, self.began = self.began, self.began + seconds
        earlier = max(self.began, self._first_began) - max(was, self._first_began)
        return now, Step(seconds, was, earlier, self.began)


def _read() -> tuple[float, float]:
    now = time.time()
    return round(now, 3), now - time.clock_gettime(_STEADY)
