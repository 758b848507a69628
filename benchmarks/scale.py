"""Look-up cost, refresh time and memory for 1,000 and 10,000 TPUs of 64 workers."""

import statistics
import time

from tests.running import eventually, fetch, metric

from . import fleets, wrk
from .processes import Running, service
from .rounds import ROUNDS, Figures


def measure() -> Figures:
    figures = {}
    for size in (1000, 10_000):
        with (
            fleets.fleet(size, 64) as emulator,
            fleets.churning(emulator, 64),
            service(*fleets.flags(emulator)) as replica,
        ):
            first = _refreshes(replica)
            eventually(
                lambda replica=replica, first=first: _refreshes(replica)[0] >= first[0] + 2, timeout=60
            )
            count, seconds = _refreshes(replica)
            path = fleets.endpoints_path(1)
            own = {
                "first listing, s": first[1] / first[0],
                "later refresh, s": (seconds - first[1]) / (count - first[0]),
                "uncached look-up, ms": statistics.median(_time(replica, index) for index in range(500)),
                "cached, a second": statistics.median(
                    wrk.run(replica.url + path).rate for _ in range(ROUNDS)
                ),
                "peak MB": replica.peak_megabytes(),
            }
        figures |= {f"{size:,} TPUs, {name}": value for name, value in own.items()}
    return figures


def _refreshes(replica: Running) -> tuple[float, float]:
    """How many there have been, and the seconds that they took."""
    sample = f'tpu_discovery_upstream_duration_seconds_%s{{scope="{fleets.SCOPE}"}}'
    return eventually(lambda: metric(replica.url, sample % "count")), metric(replica.url, sample % "sum")


def _time(replica: Running, index: int) -> float:
    began = time.perf_counter()
    assert fetch(replica.url, fleets.endpoints_path(index)).status == 200
    return 1000 * (time.perf_counter() - began)
