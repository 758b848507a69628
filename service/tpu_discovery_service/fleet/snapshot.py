"""Every scope's state at one moment, and the rules of age and precedence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .listing import Listing, ScopeState
from .scope import Place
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
        """For a thing that none of the states has: those that say no, those that cannot say, and the excused.

        A scope that has been denied since start-up is excused, as long as another works.
        """
        fresh = [state for state in states if self.fresh(state, now)]
        unknown = [state for state in states if not self.fresh(state, now)]
        excused = [state for state in unknown if fresh and state.denied_since_start]
        return fresh, [state for state in unknown if not (fresh and state.denied_since_start)], excused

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
        """The other scope that speaks for this TPU, if one does.

        A live scope speaks for all of its project and zone, even where it lacks the TPU or has expired:
        otherwise a file would bring a deleted TPU back. It steps aside only if it has never worked.
        Among files, the first speaks.
        """
        if state.scope.live or tpu.project is None:
            return None
        for other in self.states:
            speaks = other.scope.live and (other.listing or not other.failure)
            if speaks and other.scope.project == tpu.project and other.covers_zone(tpu.zone):
                return other
        first = next(other for other in self.states if _has_twin(other, tpu))
        return None if first is state else first

    def tpus(self, now: float) -> Iterator[Tpu]:
        """Each TPU of the usable listings, once."""
        for state in self.states:
            yield from (tpu for tpu in self.usable(state, now) or () if not self.outranked(state, tpu))


def _has_twin(state: ScopeState, tpu: Tpu) -> bool:
    twins = state.listing.by_name.get(tpu.name, ()) if state.listing else ()
    return any((twin.project, twin.zone) == (tpu.project, tpu.zone) for twin in twins)
