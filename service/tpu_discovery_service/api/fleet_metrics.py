"""Gauges made from the snapshot at each scrape, so that a deleted TPU's series goes with it."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..cache.store import Store
from ..fleet.snapshot import Snapshot


class FleetMetrics(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        snapshot, now = self._store.snapshot, self._store.clock()
        yield from _scopes(snapshot, now)
        yield from _fleet(snapshot, now)


def _scopes(snapshot: Snapshot, now: float) -> Iterator[Metric]:
    age = GaugeMetricFamily(
        "tpu_discovery_listing_age_seconds", "Age of the last good listing.", labels=["scope"]
    )
    fresh = GaugeMetricFamily("tpu_discovery_listing_fresh", "1 if the listing is fresh.", labels=["scope"])
    usable = GaugeMetricFamily(
        "tpu_discovery_listing_usable", "1 if the listing is served, fresh or stale.", labels=["scope"]
    )
    for state in snapshot.states:
        if state.listing:
            age.add_metric([state.scope.name], now - state.listing.started)
        fresh.add_metric([state.scope.name], snapshot.fresh(state, now))
        usable.add_metric([state.scope.name], snapshot.usable(state, now) is not None)
    yield from (age, fresh, usable)


def _fleet(snapshot: Snapshot, now: float) -> Iterator[Metric]:
    tpus: Counter[tuple[str, ...]] = Counter()
    chips: Counter[tuple[str, ...]] = Counter()
    for tpu in snapshot.tpus(now):
        group = tpu.status.value, tpu.accelerator_type or "", tpu.zone or ""
        tpus[group] += 1
        chips[group] += tpu.chips or 0
    for name, counts in (("TPUs", tpus), ("Chips", chips)):
        labels = ["status", "accelerator_type", "zone"]
        gauge = GaugeMetricFamily(f"tpu_discovery_{name.lower()}", f"{name} in the fleet.", labels=labels)
        for values, count in counts.items():
            gauge.add_metric(values, count)
        yield gauge
