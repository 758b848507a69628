"""All scopes' refresh loops. Each has its own thread, so one that hangs does not hold up another."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry

from ..fleet.scope import Kind, Scope
from ..fleet.snapshot import Timing
from ..sources import Source
from .disk import DiskCopy
from .history import History
from .poller import Poller
from .report import Report
from .store import Store


class Refresher:
    def __init__(
        self,
        sources: Sequence[Source],
        timing: Timing,
        registry: CollectorRegistry,
        clock: Callable[[], float] = time.monotonic,
        state_dir: Path | None = None,
    ) -> None:
        self.store = Store([source.scope for source in sources], timing, clock)
        self.history = History(self.store)
        report = Report(registry, self.history)
        self.pollers = {
            source.scope: Poller(source, self.store, report, _copy(state_dir, source.scope))
            for source in sources
        }

    def start(self, patience: float) -> None:
        """Start every loop, and give their first refreshes up to `patience` seconds."""
        for poller in self.pollers.values():
            poller.start()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not all(poller.tried for poller in self.pollers.values()):
            time.sleep(0.005)

    def stop(self) -> None:
        for poller in self.pollers.values():
            poller.stop()

    def dead_scopes(self) -> list[Scope]:
        return [scope for scope, poller in self.pollers.items() if not poller.alive]

    def ask_early(self, scopes: Iterable[Scope]) -> Callable[[], bool] | None:
        """Ask the scopes for an early refresh. Return a test for their end, or None if none will come."""
        asked = [self.pollers[scope].ask_early() for scope in scopes if scope in self.pollers]
        tests = [test for test in asked if test]
        return (lambda: all(test() for test in tests)) if tests else None


def _copy(state_dir: Path | None, scope: Scope) -> DiskCopy | None:
    """A file is its own copy."""
    return DiskCopy(state_dir, scope) if state_dir and scope.kind is not Kind.RECORD else None
