"""Which scope speaks for a TPU that several list."""

import math
from collections.abc import Iterator, Sequence

from .listing import ScopeState
from .scope import Kind
from .tpu import Status, Tpu


def outranked(states: Sequence[ScopeState], state: ScopeState, tpu: Tpu) -> ScopeState | None:
    """The other scope that speaks for this TPU, if one does."""
    if tpu.project is None:
        return None
    if state.scope.kind is Kind.RECORD:
        return _above_record(states, state, tpu)
    if state.scope.kind is Kind.REQUESTS:
        return _above_placeholder(states, state, tpu)
    placeholders = twins(states, Kind.REQUESTS, tpu)
    above = next((other for other, twin in placeholders if _prevails(other, twin, state, tpu)), None)
    return above or _without_request(states, state, tpu)


def twins(states: Sequence[ScopeState], kind: Kind, tpu: Tpu) -> Iterator[tuple[ScopeState, Tpu]]:
    """The entries with this TPU's project, zone and name in the scopes of one kind."""
    for state in states:
        if state.scope.kind is kind and state.listing:
            for twin in state.listing.by_name.get(tpu.name, ()):
                if (twin.project, twin.zone) == (tpu.project, tpu.zone):
                    yield state, twin


def node_scope(states: Sequence[ScopeState], tpu: Tpu) -> ScopeState | None:
    """The scope that lists the nodes of this TPU's project and zone."""
    for state in states:
        if (
            state.scope.kind is Kind.LIVE
            and state.scope.project == tpu.project
            and state.covers_zone(tpu.zone)
        ):
            return state
    return None


def postdates(nodes: ScopeState, node: Tpu, requests: ScopeState) -> bool:
    """Whether a node appeared after queued resources could last be listed, so that its own is unknown."""
    if not (requests.failure and requests.listing and nodes.listing):
        return False
    seen_later = nodes.listing.newer_than.get(node.uid, -math.inf) > requests.listing.ended
    return seen_later or (node.created or "") > requests.listing.date


def _without_request(states: Sequence[ScopeState], nodes: ScopeState, node: Tpu) -> ScopeState | None:
    """The scope that has shown, since nodes could last be listed, that a node's queued resource is gone."""
    if nodes.failed_at is None or node.group is None:
        return None
    for state in states:
        listing = (
            state.listing if state.scope.kind is Kind.REQUESTS and state.covers_zone(node.zone) else None
        )
        if listing and listing.changed > nodes.failed_at:
            kept = any(each.zone == node.zone for each in listing.members.get(node.group, ()))
            return None if kept else state
    return None


def _above_record(states: Sequence[ScopeState], state: ScopeState, tpu: Tpu) -> ScopeState | None:
    """The API speaks for all of its project and zone, even where it lacks the TPU or has expired.

    Otherwise a file would bring a deleted TPU back. It steps aside only if it has never worked, before
    a restart either. Among files, the first speaks.
    """
    api = node_scope(states, tpu)
    if api and (api.listing or api.lapsed or not api.failure):
        return api
    first, _ = next(twins(states, Kind.RECORD, tpu))
    return None if first is state else first


def _above_placeholder(
    states: Sequence[ScopeState], state: ScopeState, placeholder: Tpu
) -> ScopeState | None:
    for other, node in twins(states, Kind.LIVE, placeholder):
        return None if _prevails(state, placeholder, other, node) else other
    # Its nodes exist or existed, so a listing that cannot be refreshed knows less than the nodes' own.
    return node_scope(states, placeholder) if state.failure and placeholder.due else None


def _prevails(requests: ScopeState, placeholder: Tpu, nodes: ScopeState, node: Tpu) -> bool:
    """An ended queued resource overrides its node's state, and a waiting one a gone node of the same name.

    An end is final, so it still counts when queued resources can no longer be listed.
    """
    if node.group == placeholder.group:
        if nodes.failure and node.created and node.created < (placeholder.created or ""):
            return True  # the node is of an earlier request of this name
        return placeholder.status is Status.GONE and not postdates(nodes, node, requests)
    waiting = placeholder.status is not Status.GONE and not placeholder.due
    return waiting and node.status is Status.GONE and not requests.failure
