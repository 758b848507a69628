"""Every scope's state at one moment, and the rules of age and precedence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import precedence
from .listing import Listing, ScopeState
from .scope import Kind, Place
from .tpu import Tpu


@dataclass(frozen=True, kw_only=True)
class Timing:
    """In seconds."""

    refresh: float
    deadline: float
    max_stale: float

    @property
    def overdue(self) -> float:
        """The time from the end of a listing until the next is two intervals and a deadline late."""
        return 3 * self.refresh + self.deadline


@dataclass(frozen=True)
class Snapshot:
    states: tuple[ScopeState, ...]
    timing: Timing
    serial: int = 0
    """Differs from that of every earlier snapshot."""

    def covering(self, place: Place) -> list[ScopeState]:
        return [state for state in self.states if state.covers(place)]

    def usable(self, state: ScopeState, now: float) -> Listing | None:
        """The state's listing, unless it has expired."""
        listing = state.listing
        return listing if listing and now < listing.started + self.timing.max_stale else None

    def stale_at(self, state: ScopeState) -> float:
        if state.listing is None:
            return -math.inf
        overdue = min(
            state.listing.ended + self.timing.overdue, state.listing.started + self.timing.max_stale
        )
        return overdue if state.failed_at is None else min(overdue, state.failed_at)

    def fresh(self, state: ScopeState, now: float) -> bool:
        return state.failure is None and now < self.stale_at(state)

    def witnesses(
        self, states: Sequence[ScopeState], now: float
    ) -> tuple[list[ScopeState], list[ScopeState], list[ScopeState]]:
        """For a thing that none has: the states that say no, those that cannot say, and the excused."""
        fresh = [state for state in states if self.fresh(state, now)]
        unknown = [state for state in states if not self.fresh(state, now)]
        return fresh, *excuse(unknown, fresh)

    def freshness(self, state: ScopeState, now: float) -> str:
        if state.listing is None:
            return "never_loaded"
        if not self.usable(state, now):
            return "expired"
        return "fresh" if self.fresh(state, now) else "stale"

    def next_change(self, now: float) -> float:
        """When a listing next turns stale or expires, if no refresh comes first."""
        moments = [
            moment
            for state in self.states
            if state.listing
            for moment in (self.stale_at(state), state.listing.started + self.timing.max_stale)
        ]
        return min((moment for moment in moments if moment > now), default=math.inf)

    def outranked(self, state: ScopeState, tpu: Tpu) -> ScopeState | None:
        """The other scope that speaks for this TPU, if one does."""
        return precedence.outranked(self.states, state, tpu)

    def tpus(self, now: float) -> Iterator[Tpu]:
        """Each TPU of the usable listings, once."""
        for state in self.states:
            for tpu in self.usable(state, now) or ():
                # A node that should exist is not known to be missing unless the nodes can be listed.
                nodes = precedence.node_scope(self.states, tpu) if tpu.due else None
                if not self.outranked(state, tpu) and (nodes is None or self.usable(nodes, now)):
                    yield tpu


def excuse(
    failing: Sequence[ScopeState], working: Sequence[ScopeState]
) -> tuple[list[ScopeState], list[ScopeState]]:
    """Part the failing scopes into those that stand in the way of a "no", and those that do not.

    Requests never do. Nor does a scope that has been denied since start-up, as long as another works.
    """
    another = any(state.scope.kind is not Kind.REQUESTS for state in working)

    def excused(state: ScopeState) -> bool:
        return state.scope.kind is Kind.REQUESTS or (another and state.denied_since_start)

    return [state for state in failing if not excused(state)], list(filter(excused, failing))
