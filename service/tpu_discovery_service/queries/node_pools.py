"""Lists node pools, or looks one up by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..fleet.listing import ScopeState
from ..fleet.node_pool import NodePool
from ..fleet.scope import Kind
from ..fleet.snapshot import Snapshot, split_failures
from . import refusals
from .result import Code, Refusal, Result


@dataclass(frozen=True)
class Pools:
    pools: Sequence[NodePool]
    unchecked: Sequence[ScopeState] = ()


def find_pools(snapshot: Snapshot, now: float, name: str | None, cluster: str | None) -> Result[Pools]:
    every = [state for state in snapshot.states if state.scope.kind is Kind.NODE_POOLS]
    states = [state for state in every if cluster is None or cluster in _spellings(state.scope.name)]
    if not states:
        return Result(_not_listed(cluster, every))
    return _all(snapshot, now, states) if name is None else _one(snapshot, now, name, states)


def _all(snapshot: Snapshot, now: float, states: Sequence[ScopeState]) -> Result[Pools]:
    readable = [state for state in states if snapshot.usable(state, now)]
    unchecked = [state for state in states if not snapshot.usable(state, now)]
    pools = sorted((pool for state in readable for pool in _pools(state)), key=lambda p: (p.name, p.cluster))
    blocking, _ = split_failures(unchecked, readable)
    if blocking and not pools:
        return Result(refusals.unreadable(None, blocking, "Cannot list the node pools"))
    content = (
        tuple(state.listing and state.listing.digest for state in readable),
        tuple((state.scope, refusals.why_not_fresh(state)) for state in unchecked),
    )
    return Result(Pools(pools, unchecked), content, readable)


def _one(snapshot: Snapshot, now: float, name: str, states: Sequence[ScopeState]) -> Result[Pools]:
    """An expired listing still makes a name ambiguous, so that an outage cannot change the answer."""
    found = [(state, pool) for state in states for pool in _pools(state) if pool.name == name]
    holders = [state for state, _ in found]
    if len(found) > 1:
        return Result(_ambiguous(name, holders), depends_on=holders)
    if found and snapshot.usable(holders[0], now):
        return Result(Pools([found[0][1]]), found[0][1], holders)
    fresh, blocking, ignorable = snapshot.split_for_not_found(states, now)
    if blocking:
        refusal = refusals.unreadable(
            None, holders or blocking, f"Cannot tell where the node pool {name!r} is"
        )
    else:
        refusal = _not_found(name, fresh, ignorable)
    readable = [state for state in states if snapshot.usable(state, now)]
    return Result(refusal, None, readable, [state.scope for state in states])


def _pools(state: ScopeState) -> Sequence[NodePool]:
    return state.listing.node_pools if state.listing else ()


def _spellings(cluster: str) -> tuple[str, ...]:
    project, location, name = cluster.split("/")[1::2]
    return cluster, f"{project}/{location}/{name}", f"{location}/{name}", name


def _not_listed(cluster: str | None, every: Sequence[ScopeState]) -> Refusal:
    if not every:
        detail = "No node pools are listed. Start the service with --gke-cluster LOCATION/NAME."
    else:
        detail = f"The cluster {cluster!r} is not listed. Add it with --gke-cluster. Listed: {_names(every)}."
    return Refusal(Code.NOT_FOUND, detail, cause=refusals.NOT_LISTED)


def _not_found(name: str, checked: Sequence[ScopeState], unchecked: Sequence[ScopeState]) -> Refusal:
    detail = f"No node pool is named {name!r}. Check the name and the cluster."
    members, postscript = (
        refusals.scope_members(checked, unchecked),
        refusals.where_searched(checked, unchecked),
    )
    return Refusal(Code.NOT_FOUND, detail, name, members, postscript=postscript)


def _ambiguous(name: str, holders: Sequence[ScopeState]) -> Refusal:
    detail = f"A node pool named {name!r} is in several clusters. Name one of {_names(holders)}."
    candidates = tuple({"name": name, "cluster": state.scope.name} for state in holders)
    return Refusal(Code.AMBIGUOUS, detail, name, (("candidates", candidates),))


def _names(states: Sequence[ScopeState]) -> str:
    return ", ".join(state.scope.name for state in states)
