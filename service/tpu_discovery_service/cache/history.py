"""A bounded record of what happened to TPUs since this replica started."""

import threading
from collections.abc import Hashable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from ..fleet.scope import Kind, Place, Scope
from ..fleet.snapshot import Snapshot
from ..fleet.tpu import Status, Tpu
from .store import Store

MOST_EVENTS = 500


class Sighting(NamedTuple):
    """As much of a TPU as tells what changed. It has no address, so the record cannot show a dead one."""

    name: str
    place: Place
    group: str | None
    status: Status
    state: str
    created: str | None
    generation: str
    complete: bool
    placeholder: bool


class Event(NamedTuple):
    at: datetime
    """When the replica saw it."""
    kind: str
    """appeared, removed, recreated, preempted, or the new status."""
    tpu: Sighting


_Fleet = dict[Hashable, Sighting]


class History:
    """Readers take `events`, newest first, without a lock: it is immutable, and replaced whole."""

    def __init__(self, store: Store) -> None:
        self.events: tuple[Event, ...] = ()
        self._store = store
        self._lock = threading.Lock()
        self._content: Hashable = None
        self._fleet: _Fleet = {}
        self._unloaded = _unloaded(store.snapshot)

    def observe(self) -> None:
        """To be called after each refresh."""
        with self._lock:
            snapshot = self._store.snapshot
            content = tuple((s.scope, s.listing and s.listing.digest, s.failure) for s in snapshot.states)
            if content == self._content:
                return
            fleet, unloaded = _fleet(snapshot), _unloaded(snapshot)
            if self._unloaded <= unloaded:  # a scope's first listing is not news
                at = datetime.now(UTC)
                news = [Event(at, kind, tpu) for kind, tpu in _differences(self._fleet, fleet)]
                self.events = (*news, *self.events)[:MOST_EVENTS]
            self._content, self._fleet, self._unloaded = content, fleet, unloaded


def _unloaded(snapshot: Snapshot) -> set[Scope]:
    states = (state for state in snapshot.states if state.scope.kind is not Kind.NODE_POOLS)
    return {state.scope for state in states if state.listing is None}


def _fleet(snapshot: Snapshot) -> _Fleet:
    """Expired listings count too: an outage removes no TPU."""
    return {
        _identity(tpu): _sighting(tpu, placeholder=state.scope.kind is Kind.REQUESTS)
        for state in snapshot.states
        for tpu in state.listing or ()
        if not snapshot.outranked(state, tpu)
    }


def _identity(tpu: Tpu) -> Hashable:
    """A slice in a cluster has no zone until it is scheduled."""
    return (tpu.name, tpu.namespace, tpu.group) if tpu.namespace else (tpu.name, tpu.project, tpu.zone)


def _sighting(tpu: Tpu, *, placeholder: bool) -> Sighting:
    version = tpu.created, tpu.generation, tpu.complete
    return Sighting(tpu.name, Place.of(tpu), tpu.group, tpu.status, tpu.state, *version, placeholder)


def _differences(before: _Fleet, after: _Fleet) -> Iterator[tuple[str, Sighting]]:
    for identity, new in after.items():
        if kind := _kind(before.get(identity), new):
            yield kind, new
    yield from (("removed", old) for identity, old in before.items() if identity not in after)


def _kind(old: Sighting | None, new: Sighting) -> str | None:
    if old is None:
        return "appeared"
    # The generation also changes as a starting TPU gets its addresses.
    moved = old.generation != new.generation and new.complete and (old.complete or old.status is Status.GONE)
    if old.placeholder == new.placeholder and (old.created != new.created or moved):
        return "recreated"
    if (old.status, old.state) == (new.status, new.state):
        return None
    return "preempted" if new.state == "PREEMPTED" else new.status.value
