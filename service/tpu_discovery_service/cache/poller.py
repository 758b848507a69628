"""The refresh loop of one scope."""

import logging
import math
import threading
from collections.abc import Callable

from ..fleet.listing import after_reading
from ..fleet.scope import Failure, Reading
from ..sources import Source, SourceError, Watching
from .disk import DiskCopy
from .report import Report
from .schedule import Schedule
from .store import Store

_log = logging.getLogger(__name__)

# A listing that outlasts its deadline by this many seconds will not return.
_STUCK_AFTER = 60.0


class Poller:
    def __init__(self, source: Source, store: Store, report: Report, copy: DiskCopy | None) -> None:
        self._copy = copy
        self.scope = source.scope
        self._source = source
        self._store = store
        self._report = report
        self._timing = store.snapshot.timing
        self._schedule = Schedule(self._timing.refresh)
        self._wake = threading.Condition()
        self._stopping = False
        self._busy_since = math.inf
        self._begun = self._ended = 0
        self._thread = threading.Thread(target=self._run, name=self.scope.name, daemon=True)

    def start(self) -> None:
        if isinstance(self._source, Watching):
            self._source.watch(self._hear_news)
        self._thread.start()

    def stop(self) -> None:
        """Start no further refresh. One that is under way is left to end with the process."""
        with self._wake:
            self._stopping = True
            self._wake.notify()
        if isinstance(self._source, Watching):
            self._source.close()

    @property
    def alive(self) -> bool:
        busy_for = self._store.clock() - self._busy_since
        return self._thread.is_alive() and busy_for < self._timing.deadline + _STUCK_AFTER

    @property
    def tried(self) -> bool:
        return self._ended > 0

    def ask_early(self) -> Callable[[], bool] | None:
        """Ask for a refresh that starts after this call, and return a test for its end.

        All askers share that refresh. None means that there will be none, because the scope is backing off.
        """
        with self._wake:
            if not (self._thread.is_alive() and self._schedule.ask_early()):
                return None
            wanted = self._begun + 1
            self._wake.notify()
        return lambda: self._ended >= wanted or self._store.states(self.scope)[0].failure is not None

    def refresh(self) -> None:
        clock = self._store.clock
        with self._wake:
            started = self._busy_since = clock()
            self._begun += 1
            self._schedule.begin(started)
        outcome = self._read()
        now = clock()
        before = self._store.states(self.scope)
        if self._copy and not self.tried and (isinstance(outcome, Failure) or outcome.unreachable):
            before = self._copy.load(now, self._timing.max_stale) or before
        if isinstance(outcome, Failure):
            after = tuple(state.failed(outcome, now) for state in before)
        else:
            after = after_reading(before, outcome, started, now)
            if self._copy:
                self._copy.save(after, clock())
                self._report.saved(self.scope, failing=self._copy.failing)
        self._store.publish(self.scope, after)
        with self._wake:
            self._busy_since = math.inf
            self._ended += 1
            self._schedule.end(now, failed=isinstance(outcome, Failure))
        self._store.announce()
        self._report.refreshed(before, after, now - started)

    def _hear_news(self) -> None:
        with self._wake:
            self._schedule.hear_news()
            self._wake.notify()

    def _read(self) -> Reading | Failure:
        try:
            return self._source.read(self._timing.deadline)
        except SourceError as error:
            return error.failure
        except Exception as error:
            # A fault in a source is an outage of its scope, not the end of the loop.
            _log.exception("Unexpected error while listing %s", self.scope.name)
            return Failure(f"Unexpected {type(error).__name__}. The service's log has the details.")

    def _run(self) -> None:
        while self._wait_until_due():
            self.refresh()

    def _wait_until_due(self) -> bool:
        with self._wake:
            while not self._stopping and (left := self._schedule.due - self._store.clock()) > 0:
                self._wake.wait(left)
            return not self._stopping
