"""Lets time pass for the history, or sets its wall clock. The monotonic clock is the rig's."""

import time


class Clocks:
    def __init__(self, monkeypatch, source=None):
        """Time comes from `source`, if that is given."""
        self._passed = self._error = 0
        wall, steady = source or time.time, time.clock_gettime
        monkeypatch.setattr(time, "time", lambda: wall() + self._passed + self._error)
        monkeypatch.setattr(
            time, "clock_gettime", lambda which: (source() if source else steady(which)) + self._passed
        )

    def wait(self, seconds):
        self._passed += seconds

    def set_ahead(self, seconds):
        self._error += seconds
