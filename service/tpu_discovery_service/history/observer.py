"""Finds the TPUs that a refresh may have changed, and what all the scopes now say of each.

Several requests may ask for one node name, and a dead one stays listed beside its successors. So each
request's TPU is observed by itself, whichever of them a look-up would serve.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..fleet.listing import ScopeState
from ..fleet.scope import Kind, Scope, within
from ..fleet.snapshot import Snapshot
from ..fleet.tpu import Ending, Status, Tpu
from ..refresh.changes import Refresh, identity
from .clock import Step
from .events import scope_key
from .lifecycle import Listed, asked_for

_Entry = tuple[ScopeState, Tpu]

Known = Callable[[], Iterable[tuple[Tpu, Sequence[str]]]]
"""Gives each TPU that is being followed, with the keys of its scopes."""


class Key(NamedTuple):
    identity: Hashable
    scope: str | None
    """With no project, a namesake in another scope is another TPU."""
    group: str | None

    @classmethod
    def of(cls, tpu: Tpu, scope: str) -> "Key":
        return cls(identity(tpu), None if tpu.project else scope, tpu.group)


class Instant(NamedTuple):
    wall: float
    monotonic: float

    def moved(self, step: Step) -> "Instant":
        return self._replace(wall=step.moved(self.wall))


@dataclass(frozen=True)
class Moment:
    """A snapshot, and the present by both clocks."""

    snapshot: Snapshot
    wall: float
    monotonic: float

    def began(self, state: ScopeState) -> Instant:
        """When the state's listing began."""
        started = state.listing.started if state.listing else self.monotonic
        return Instant(self.wall - (self.monotonic - started), started)


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One TPU at one moment. It holds no listing, so it is cheap to keep. Scopes are given by their keys."""

    key: Key
    time: float
    listed: Listed | None
    """None if no scope has it."""
    served_by: Scope | None
    began: float
    """When the listing that has it began."""
    scopes: tuple[str, ...]
    """Those that have it, the one that is served first."""
    blind: frozenset[str]
    """Those that could have it, and cannot be listed."""
    previous: Mapping[str, Instant]
    """When each that could have it was listed before."""
    first_of: frozenset[str]
    """Those whose first listing of its place this is."""
    name_in_use: bool
    """A TPU of another request, or of none, has its name and is not gone."""

    def moved(self, step: Step) -> "Observation":
        previous = {key: each.moved(step) for key, each in self.previous.items()}
        return replace(self, time=step.moved(self.time), began=step.moved(self.began), previous=previous)


class Observer:
    """Only a listing that this process has just made counts. Use it from one thread at a time."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self.listed: dict[str, Instant] = {}
        """When each scope was last listed, by key."""
        self.saved: Mapping[str, float] = {}
        """When each scope was last listed before this process resumed, by any replica."""
        self._first_listings: list[tuple[str, Moment]] | None = []  # of a scope or a zone, until `resume`
        self._unseen_zones: dict[str, frozenset[str]] = {}  # unreachable ever since the first listing
        self._attempted: set[Scope] = set()
        self._peers: dict[Hashable, list[Scope]] = {}
        for scope in (scope for scope in scopes if scope.kind.holds_tpus):
            self._peers.setdefault(_project(scope), []).append(scope)

    def follow(self, step: Step) -> None:
        self.listed = {key: each.moved(step) for key, each in self.listed.items()}
        self.saved = {key: step.moved(each) for key, each in self.saved.items()}
        if first := self._first_listings:
            first[:] = [(key, replace(then, wall=step.moved(then.wall))) for key, then in first]

    def absent_at_first(self, known: Known) -> Iterator[Observation]:
        """Observe the TPUs that first listings lacked, as if they had been known then."""
        for key, then in self._first_listings or ():
            found = (self._observe(tpu, scopes[0], then, ()) for tpu, scopes in known() if key in scopes)
            yield from (replace(seen, previous={}) for seen in found if not seen.listed)

    def resume(self, known: Known, now: Moment) -> list[Observation]:
        """Observe every TPU again, once `saved` is set."""
        self._first_listings = None
        self._attempted -= {state.scope for state in now.snapshot.states if self._is_behind(state, now)}
        ready = {s for peers in self._peers.values() if self._attempted.issuperset(peers) for s in peers}
        states = [state for state in now.snapshot.states if state.scope in ready]
        return self._observe_all(_everything_in(states, known), now)

    def observe(self, refresh: Refresh, known: Known, now: Moment) -> list[Observation]:
        """The moment's snapshot may be later than the refresh's, if another scope was refreshed meanwhile."""
        whole = refresh.after[0]
        scope, peers = whole.scope, self._peers.get(_project(whole.scope), [])
        first = scope not in self._attempted
        if first and self._is_behind(whole, now):
            return []
        self._attempted.add(scope)
        states: Sequence[ScopeState] = [whole]
        if not scope.kind.holds_tpus:
            touched = _noticed(refresh, known) if self._attempted.issuperset(peers) else []
        elif not self._attempted.issuperset(peers):
            return []  # a node and its request tell one story, so at start-up wait for both
        elif first or _failing(refresh.before) != _failing(refresh.after):
            states = [state for state in now.snapshot.states if state.scope in (peers if first else [scope])]
            touched = _everything_in(states, known)
        else:
            touched = [(change.tpu, scope_key(scope)) for change in refresh.changes]
        new_notices = scope.kind is Kind.NOTICES and scope_key(scope) not in self.listed
        return self._observe_all(touched, now, states, [scope_key(scope)] if new_notices else [])

    def _is_behind(self, state: ScopeState, now: Moment) -> bool:
        """Whether another replica has saved what it saw after this listing began."""
        saved = self.saved.get(scope_key(state.scope), 0)
        return not state.failure and round(now.began(state).wall, 3) < saved <= now.wall

    def _observe_all(
        self,
        touched: Iterable[tuple[Tpu, str]],
        now: Moment,
        refreshed: Sequence[ScopeState] = (),
        first_of: Sequence[str] = (),
    ) -> list[Observation]:
        unique = {Key.of(tpu, scope): (tpu, scope) for tpu, scope in touched}
        found = [self._observe(tpu, scope, now, first_of) for tpu, scope in unique.values()]
        for state in (state for state in refreshed if not state.failure):
            key, began = scope_key(state.scope), now.began(state)
            unseen = self._unseen_zones.get(key, state.split_off) & state.split_off
            if self._first_listings is not None and unseen != self._unseen_zones.get(key):
                self._first_listings.append((key, now))
            self._unseen_zones[key] = unseen
            if state.split_off and key in self.listed:  # another replica may be seeing those zones
                began = began._replace(monotonic=self.listed[key].monotonic)
            self.listed[key] = began
        return sorted(found, key=lambda each: bool(each.listed and each.listed.tpu.status is not Status.GONE))

    def _observe(self, probe: Tpu, scope: str, now: Moment, first_of: Sequence[str]) -> Observation:
        """`probe` is any entry of the TPU, from the scope with that key."""
        snapshot, states = now.snapshot, now.snapshot.scopes_for(probe)
        namesakes = list(_namesakes(snapshot, probe, scope))
        entries = [entry for entry in namesakes if entry[1].group == probe.group]
        blind = frozenset(scope_key(state.scope) for state in states if not _sees(state, probe.zone))
        keys = [scope_key(state.scope) for state, _ in entries]
        listed, first = None, [*first_of]
        if served := _served(snapshot, entries):
            state, tpu = served
            keys.insert(0, scope_key(state.scope))
            first += keys[:1] if self._is_first_sight(keys[0], tpu.zone) else ()
            requests = (t for s, t in entries if s.scope.kind is Kind.QUEUE and _sees(s, tpu.zone))
            listed = Listed(
                tpu=replace(snapshot.with_notices(tpu, now.monotonic), workers=(), pods=(), instances=()),
                has_addresses=any(worker.address or worker.external_address for worker in tpu.workers),
                is_placeholder=state.scope.kind is Kind.QUEUE,
                request=next((each for each in requests if asked_for(each, tpu)), None),
            )
        return Observation(
            key=Key.of(probe, scope),
            time=now.wall,
            listed=listed,
            served_by=served[0].scope if served else None,
            began=now.began(served[0]).wall if served else now.wall,
            scopes=tuple(dict.fromkeys(keys)),
            blind=blind,
            previous={key: self.listed[key] for s in states if (key := scope_key(s.scope)) in self.listed},
            first_of=frozenset(first),
            name_in_use=any(
                tpu.group != probe.group
                and tpu.status is not Status.GONE
                and not snapshot.overridden_by(s, tpu)
                for s, tpu in namesakes
            ),
        )

    def _is_first_sight(self, scope: str, zone: str | None) -> bool:
        return scope not in self.listed or any(within(zone, z) for z in self._unseen_zones.get(scope, ()))


def _project(scope: Scope) -> Hashable:
    return (scope.api, scope.project) if scope.project else scope


def _failing(states: Sequence[ScopeState]) -> set[str]:
    return {state.scope.name for state in states if state.failure}


def _noticed(refresh: Refresh, known: Known) -> list[tuple[Tpu, str]]:
    """For a scope of notices: the TPUs that it has any for."""
    uids = {uid for state in refresh.after if state.listing for uid in state.listing.notices}
    followed = known() if refresh.differs and uids else ()
    return [(tpu, scopes[0]) for tpu, scopes in followed if tpu.uid in uids]


def _everything_in(states: Sequence[ScopeState], known: Known) -> list[tuple[Tpu, str]]:
    """The TPUs that these scopes had, and those that they have."""
    keys = {scope_key(state.scope) for state in states}
    return [
        *((tpu, scopes[0]) for tpu, scopes in known() if not keys.isdisjoint(scopes)),
        *((tpu, scope_key(state.scope)) for state in states for tpu in state.listing or ()),
    ]


def _namesakes(snapshot: Snapshot, probe: Tpu, scope: str) -> Iterator[_Entry]:
    for state in snapshot.scopes_for(probe):
        if state.listing and (probe.project or scope_key(state.scope) == scope):
            named = state.listing.by_name.get(probe.name, ())
            yield from ((state, tpu) for tpu in named if identity(tpu) == identity(probe))


def _served(snapshot: Snapshot, entries: Sequence[_Entry]) -> _Entry | None:
    """Of one TPU's entries, the one that a look-up would serve if no other TPU had the name."""
    standing = [(state, tpu) for state, tpu in entries if not snapshot.overridden_by(state, tpu)]
    nodes = [entry for entry in entries if entry[0].scope.kind is Kind.LIVE]
    requests = [entry for entry in entries if entry[0].scope.kind is Kind.QUEUE]
    if not (found := standing or nodes or requests):
        return None
    served = min(found, key=lambda entry: entry[1].status is Status.GONE)
    if served[1].ending is Ending.STOPPED:  # someone may be deleting the request of a lost node
        lost = ((state, node) for state, node in nodes if node.ending is Ending.PREEMPTED)
        return next((each for each in lost if asked_for(served[1], each[1]) and not each[0].failure), served)
    return served


def _sees(state: ScopeState, location: str | None) -> bool:
    """Whether the scope's latest refresh worked, and reached all of this zone or region."""
    lost = any(within(location, zone) or within(zone, location or "") for zone in state.split_off)
    return bool(state.listing) and not (state.failure or lost)
