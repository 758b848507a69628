"""The things that one name might stand for: TPUs, and groups of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .listing import ScopeState
from .precedence import node_scope, twins
from .scope import Kind, Place
from .selection import Selection
from .snapshot import Snapshot
from .tpu import Status, Tpu


@dataclass(frozen=True)
class Candidate:
    selection: Selection
    states: tuple[ScopeState, ...]
    """The scopes that it was read from; the one that has the name comes first."""

    @property
    def tpu(self) -> Tpu:
        return self.selection.worst

    @property
    def living(self) -> bool:
        return self.tpu.status is not Status.GONE

    @property
    def kind(self) -> Kind:
        return self.states[0].scope.kind


def candidates(
    snapshot: Snapshot, now: float, name: str, place: Place, states: Sequence[ScopeState]
) -> list[Candidate]:
    """Those of expired listings too, since they make a name ambiguous."""
    groups = [
        group(snapshot, name, state, members)
        for state in states
        if state.listing
        for members in state.listing.groups.get(name, ())
        # A group of one slice with the same name is that slice.
        if [member.name for member in members] != [name] and all(map(place.holds, members))
    ]
    singles = [
        Candidate(Selection(name, (tpu,)), (state, *_awaited(snapshot, tpu)))
        for state, tpu in listed(states, name, place)
        if not snapshot.outranked(state, tpu)
        and (state.scope.kind is not Kind.REQUESTS or snapshot.usable(state, now))
    ]
    if singles:  # requests that can no longer be listed do not stand in the way of a node
        groups = [g for g in groups if g.kind is not Kind.REQUESTS or snapshot.usable(g.states[0], now)]
    return groups + [one for one in singles if not any(_is_member(one.tpu, each) for each in groups)]


def listed(states: Sequence[ScopeState], name: str, place: Place) -> Iterator[tuple[ScopeState, Tpu]]:
    for state in states:
        if state.listing:
            yield from ((state, tpu) for tpu in state.listing.by_name.get(name, ()) if place.holds(tpu))


def group(snapshot: Snapshot, name: str, state: ScopeState, members: Sequence[Tpu]) -> Candidate:
    """The group's slices in order, with each placeholder replaced by its node where there is one."""
    if members[0].status is not Status.GONE and (extra := _undeclared(snapshot, state, members)):
        reason = f"it has a node, {extra.name}, that its last listing does not ask for"
        return Candidate(Selection(name, tuple(replace(each, reason=reason) for each in members)), (state,))
    states, slices = [state], []
    for member in members:
        source, tpu = _realised(snapshot, state, member)
        states += [source, *_awaited(snapshot, tpu)]
        slices.append(tpu)
    return Candidate(Selection(name, tuple(slices)), tuple({id(each): each for each in states}.values()))


def _realised(snapshot: Snapshot, state: ScopeState, member: Tpu) -> tuple[ScopeState, Tpu]:
    if state.scope.kind is Kind.REQUESTS and member.status is not Status.GONE:
        for other, node in twins(snapshot.states, Kind.LIVE, member):
            if _fulfils(node, member) and not snapshot.outranked(other, node):
                return other, node
    return state, member


def _fulfils(node: Tpu, placeholder: Tpu) -> bool:
    """Whether the node is the one that was asked for, and not another of that name."""
    unmarked = node.group is None and placeholder.due and (node.created or "") >= (placeholder.created or "")
    return node.group == placeholder.group or unmarked


def _undeclared(snapshot: Snapshot, state: ScopeState, members: Sequence[Tpu]) -> Tpu | None:
    """A node that claims to be of the group, though the request as last listed does not ask for it."""
    first = members[0]
    nodes = node_scope(snapshot.states, first) if state.scope.kind is Kind.REQUESTS else None
    claimants = nodes.listing.members.get(first.group or "", ()) if nodes and nodes.listing else ()
    declared = {member.name for member in members}
    living = (node for node in claimants if node.zone == first.zone and node.status is not Status.GONE)
    return next((node for node in living if node.name not in declared), None)


def _awaited(snapshot: Snapshot, tpu: Tpu) -> list[ScopeState]:
    """That a node which should exist is missing rests on the listing of nodes as well."""
    nodes = node_scope(snapshot.states, tpu) if tpu.due else None
    return [nodes] if nodes else []


def _is_member(tpu: Tpu, whole: Candidate) -> bool:
    name, place = whole.selection.name, Place.of(tpu)
    return tpu.group in (name, None) and any(
        each.name == tpu.name and Place.of(each) == place and (each is tpu or tpu.group == name)
        for each in whole.selection.slices
    )
