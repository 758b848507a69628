"""The whole fleet, or the part of it that passes a filter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from . import refusals
from .finding import Finding
from .listing import ScopeState
from .scope import Place
from .snapshot import Snapshot, excuse
from .tpu import Status, Tpu


@dataclass(frozen=True, kw_only=True)
class Filter:
    place: Place = field(default_factory=Place)
    statuses: frozenset[Status] = frozenset(Status)
    accelerator_type: str | None = None
    labels: frozenset[tuple[str, str]] = frozenset()

    def passes(self, tpu: Tpu) -> bool:
        return (
            self.place.holds(tpu)
            and tpu.status in self.statuses
            and self.accelerator_type in (None, tpu.accelerator_type)
            and self.labels.issubset(tpu.labels)
        )


@dataclass(frozen=True)
class Survey:
    tpus: Callable[[], list[Tpu]]
    """Deferred: checking that a kept answer still holds must not cost a pass over the fleet."""
    unchecked: Sequence[ScopeState]


def survey(snapshot: Snapshot, now: float, wanted: Filter) -> Finding[Survey]:
    states = snapshot.covering(wanted.place)
    readable = [state for state in states if snapshot.usable(state, now)]
    unchecked = [state for state in states if not snapshot.usable(state, now)]
    blocking, _ = excuse(unchecked, readable)
    if blocking and not any(map(wanted.passes, snapshot.tpus(now))):
        return Finding(refusals.unreadable(None, blocking))

    def tpus() -> list[Tpu]:
        passing = filter(wanted.passes, snapshot.tpus(now))
        return sorted(passing, key=lambda tpu: (tpu.name, tpu.project or "", tpu.zone or "", tpu.source))

    # Every scope counts, even one outside the filter: it may outrank a file inside it.
    content = tuple(
        (state.scope, state.listing and state.listing.digest, state.failure, not snapshot.usable(state, now))
        for state in snapshot.states
    )
    failing = (
        api for s in readable for api in snapshot.stood_in_for(s, filter(wanted.passes, s.listing or ()))
    )
    return Finding(Survey(tpus, unchecked), content, [*readable, *(failing if unchecked else ())])
