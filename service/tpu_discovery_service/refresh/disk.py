"""Runs file calls on a thread of their own. One on a hung mount never returns, and takes only that thread."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

PROMPT = 0.5  # seconds within which a working disk ends a call
_IDLE = 120.0  # seconds that the thread waits for work. A new one may take a malloc arena, which stays large


class Disk:
    """Calls run one at a time, in order. The disk is hung once one has made no progress for `hung_after`."""

    def __init__(self, hung_after: float) -> None:
        self._hung_after = hung_after
        self._lock = threading.Condition()
        self._calls: dict[Hashable, tuple[Callable[[], Any], Future[Any]]] = {}
        self._thread: threading.Thread | None = None
        self._progressed = math.inf
        self._last_duration = 0.0
        self._closed = False

    def submit(self, work: Callable[[], T], key: Hashable = None) -> Future[T]:
        """Queue a call. It replaces one with the same key that has not begun."""
        key = key or object()
        with self._lock:
            done = self._calls[key][1] if key in self._calls else Future()
            self._calls[key] = work, done
            self._lock.notify()
            if self._thread is None:  # not a ThreadPoolExecutor, whose threads Python waits for at exit
                self._thread = threading.Thread(target=self._work, name="disk", daemon=True)
                self._thread.start()
        return done

    def call(self, work: Callable[[], T]) -> T:
        """Return the work's result, or raise TimeoutError if the disk hangs. Work that has begun goes on."""
        if threading.current_thread() is self._thread:
            return work()
        if not self.hung:
            done = self.submit(work)
            while not (wait([done], self._hung_after / 50).done or self.hung):
                pass
            if not done.cancel() and done.done():
                return done.result()
        raise TimeoutError(f"the disk has not answered for {self._hung_after:g} seconds")

    def flush(self, timeout: float) -> None:
        """Wait for the queued calls to end."""
        wait([self.submit(lambda: None)], timeout)

    def close(self) -> None:
        """Have the thread end whenever it has nothing to do."""
        with self._lock:
            self._closed = True
            self._lock.notify()

    def note_progress(self) -> None:
        self._progressed = time.monotonic()

    @property
    def slow(self) -> bool:
        return max(self._last_duration, time.monotonic() - self._progressed) >= PROMPT

    @property
    def hung(self) -> bool:
        return time.monotonic() - self._progressed >= self._hung_after

    def _work(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._calls or self._closed, _IDLE)
                if not self._calls:
                    self._thread = None
                    return
                work, done = self._calls.pop(next(iter(self._calls)))
            if done.set_running_or_notify_cancel():
                began = self._progressed = time.monotonic()
                try:
                    done.set_result(work())
                except Exception as error:
                    done.set_exception(error)
                self._progressed, self._last_duration = math.inf, time.monotonic() - began
