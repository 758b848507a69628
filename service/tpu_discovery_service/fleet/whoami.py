"""From a machine's addresses to the worker that it is."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from . import refusals
from .candidates import Candidate, group
from .finding import Finding
from .listing import ScopeState
from .scope import Place
from .selection import Selection
from .snapshot import Snapshot
from .tpu import Tpu


@dataclass(frozen=True)
class Identity:
    name: str
    zone: str | None
    project: str | None
    slice: int
    worker: int
    rank: int


def whoami(snapshot: Snapshot, now: float, addresses: Collection[str], place: Place) -> Finding[Identity]:
    """Only a fresh listing will do: since a stale one was made, the address may have passed to a stranger."""
    shown = " or ".join(addresses)
    states = snapshot.covering(place)
    matches = [
        (state, tpu, index)
        for state in states
        for tpu in snapshot.usable(state, now) or ()
        if not tpu.addresses.isdisjoint(addresses) and place.holds(tpu) and not snapshot.outranked(state, tpu)
        for index in _workers_at(tpu, addresses)
    ]
    if len(matches) > 1:
        return Finding(refusals.shared_address(shown, [(tpu, index) for _, tpu, index in matches]))
    if not matches:
        return _nobody(snapshot, now, shown, states)
    state, tpu, index = matches[0]
    if not snapshot.fresh(state, now):
        return Finding(refusals.unreadable(shown, [state]), rests_on=[state])
    whole = _group_of(snapshot, now, tpu)
    if whole is None and _has_fellows(snapshot, tpu):
        return Finding(refusals.group_unknown(tpu), rests_on=[state])
    return _identify(whole or Candidate(Selection(tpu.name, (tpu,)), (state,)), tpu, index)


def _group_of(snapshot: Snapshot, now: float, tpu: Tpu) -> Candidate | None:
    groups = (
        group(snapshot, tpu.group, state, members)
        for state in snapshot.states
        if tpu.group and state.listing and snapshot.fresh(state, now)
        for members in state.listing.groups.get(tpu.group, ())
    )
    return next((each for each in groups if any(one is tpu for one in each.selection.slices)), None)


def _has_fellows(snapshot: Snapshot, tpu: Tpu) -> bool:
    """Whether any listing, however old, says that the TPU's group has other slices."""
    listings = (state.listing for state in snapshot.states if state.listing)
    members = (each for listing in listings for each in listing.members.get(tpu.group or "", ()))
    return tpu.multislice or any(
        each.name != tpu.name and Place.of(each) == Place.of(tpu) for each in members
    )


def _identify(whole: Candidate, tpu: Tpu, worker: int) -> Finding[Identity]:
    slices = whole.selection.slices
    before = slices[: slices.index(tpu)]
    if partial := next((each for each in before if not each.complete), None):
        return Finding(refusals.rank_unknown(tpu, partial), rests_on=whole.states)
    rank = sum(len(each.workers) for each in before) + worker
    identity = Identity(whole.selection.name, tpu.zone, tpu.project, len(before), worker, rank)
    return Finding(identity, rests_on=whole.states)


def _workers_at(tpu: Tpu, addresses: Collection[str]) -> Iterator[int]:
    return (
        index for index, worker in enumerate(tpu.workers) if any(a in addresses for a in worker.addresses)
    )


def _nobody(snapshot: Snapshot, now: float, shown: str, states: list[ScopeState]) -> Finding[Identity]:
    fresh, blocking, _ = snapshot.witnesses(states, now)
    return Finding(
        refusals.unreadable(shown, blocking) if blocking else refusals.no_worker(shown), rests_on=fresh
    )
