"""Where the current snapshot lives."""

import threading
from collections.abc import Callable, Sequence

from ..fleet.listing import ScopeState
from ..fleet.scope import Scope
from ..fleet.snapshot import Snapshot, Timing


class Store:
    """Readers take `snapshot` without a lock: it is immutable, and replaced whole."""

    def __init__(self, scopes: Sequence[Scope], timing: Timing, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._states: dict[Scope, tuple[ScopeState, ...]] = {scope: (ScopeState(scope),) for scope in scopes}
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], object]] = []
        self.snapshot = Snapshot(self._all_states(), timing)

    def states(self, scope: Scope) -> tuple[ScopeState, ...]:
        """The scope's own state, then that of each zone split off from it."""
        return self._states[scope]

    def publish(self, scope: Scope, states: tuple[ScopeState, ...]) -> None:
        with self._lock:
            self._states[scope] = states
            self.snapshot = Snapshot(self._all_states(), self.snapshot.timing, self.snapshot.serial + 1)

    def subscribe(self, listener: Callable[[], object]) -> None:
        """Have `listener` called after every refresh, on the thread that made it."""
        self._listeners.append(listener)

    def announce(self) -> None:
        for listener in self._listeners:
            listener()

    def _all_states(self) -> tuple[ScopeState, ...]:
        return tuple(state for states in self._states.values() for state in states)
