"""What is known of one scope, and how a refresh moves that on. Times are on a monotonic clock."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from .scope import Failure, Place, Reading, Scope
from .tpu import Tpu, digest


@dataclass(frozen=True)
class Listing:
    """One whole reading of a scope. It is replaced, never edited."""

    by_name: Mapping[str, tuple[Tpu, ...]]
    started: float
    ended: float
    digest: str
    """Equal just for equal content."""

    @classmethod
    def of(cls, tpus: Iterable[Tpu], started: float, ended: float) -> Self:
        by_name: dict[str, tuple[Tpu, ...]] = {}
        for tpu in tpus:
            by_name[tpu.name] = (*by_name.get(tpu.name, ()), tpu)
        return cls(
            by_name, started, ended, digest(*(tpu.digest for twins in by_name.values() for tpu in twins))
        )

    def __iter__(self) -> Iterator[Tpu]:
        return (tpu for twins in self.by_name.values() for tpu in twins)

    @cached_property
    def names_digest(self) -> str:
        return digest(*self.by_name)


@dataclass(frozen=True)
class ScopeState:
    scope: Scope
    listing: Listing | None = None
    """The last good listing, however old."""
    failure: Failure | None = None
    """Set when the latest refresh failed."""
    failed_at: float | None = None
    """When the present run of failures began."""
    split_off: frozenset[str] = frozenset()
    """Zones that an all-zones scope leaves to states of their own, because they were unreachable."""

    @property
    def denied_since_start(self) -> bool:
        return self.listing is None and self.failure is not None and self.failure.denied

    def covers(self, place: Place) -> bool:
        """Whether a TPU at that place could be in this scope."""
        scope = self.scope
        return (
            place.source in (None, scope.source)
            and place.namespace is None
            and (scope.project is None or place.project in (None, scope.project))
            and (place.zone is None or self.covers_zone(place.zone))
        )

    def covers_zone(self, zone: str | None) -> bool:
        own = self.scope.zone
        return (own is None or _within(zone, own)) and not _within_any(zone, self.split_off)

    def failed(self, failure: Failure, now: float) -> Self:
        return replace(self, failure=failure, failed_at=now if self.failed_at is None else self.failed_at)


def after_reading(
    before: tuple[ScopeState, ...], reading: Reading, started: float, now: float
) -> tuple[ScopeState, ...]:
    """A source's states after a good refresh: its whole scope first, then each unreachable zone."""
    lost = frozenset(
        zone for zone in reading.unreachable if not _within_any(zone, reading.unreachable - {zone})
    )
    reached = [tpu for tpu in reading.tpus if not _within_any(tpu.zone, lost)] if lost else reading.tpus
    whole = ScopeState(before[0].scope, Listing.of(reached, started, now), split_off=lost)
    return (whole, *(_unreachable(before, zone, now) for zone in sorted(lost)))


def _unreachable(before: tuple[ScopeState, ...], zone: str, now: float) -> ScopeState:
    """The zone keeps its previous listing and that listing's age."""
    whole = before[0].scope
    scope = replace(whole, name=f"{whole.name.rpartition('/')[0]}/{zone}", zone=zone)
    # Upstream may name a region at one refresh and one of its zones at the next.
    parts = [state for state in before if state.covers_zone(zone) or _within(state.scope.zone, zone)]
    listings = [state.listing for state in parts if state.listing]
    listing = None
    if len(listings) == len(parts):
        kept = (tpu for listing in listings for tpu in listing if _within(tpu.zone, zone))
        oldest = min(listings, key=lambda listing: listing.started)
        listing = Listing.of(kept, oldest.started, oldest.ended)
    failed_at = min((state.failed_at for state in parts if state.failed_at is not None), default=now)
    failure = Failure(f"Google reports {zone} as unreachable. Try again later, or ask with another zone.")
    return ScopeState(scope, listing, failure, failed_at)


def _within(zone: str | None, location: str) -> bool:
    """A location is a zone or a region."""
    return zone is not None and (zone == location or zone.startswith(f"{location}-"))


def _within_any(zone: str | None, locations: frozenset[str]) -> bool:
    return any(_within(zone, location) for location in locations)
