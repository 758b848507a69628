"""10,000 waiters and one change: the time until the last has its answer.

The clock starts when the server is told: for Consul at the registration, and for the service when the
emulator lets go the listing that has the change. The wait for the next poll is not in the figure.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.running import eventually, fetch, metric

from . import fleets, peers
from .crowd import crowd, get
from .processes import service
from .rounds import Figures, alternate

WAITERS = 10_000


def measure() -> Figures:
    figures = {}
    for name, (seconds, megabytes) in alternate(
        {"tpu-discovery": _service, "Consul catalog": _consul}
    ).items():
        figures |= {f"{name}, last answer, s": seconds, f"{name}, peak MB": megabytes}
    return figures


def _service() -> tuple[float, float]:
    path = fleets.endpoints_path(0)
    with fleets.fleet(1, 4) as emulator, service(*fleets.flags(emulator)) as replica:
        header = f"If-None-Match: {fetch(replica.url, path).headers['ETag']}\r\n"
        with crowd(replica.port, WAITERS, get(f"{path}?wait=300", header)) as waiting:
            eventually(lambda: metric(replica.url, "tpu_discovery_waiters") == WAITERS)
            emulator.cloud.delay(15)
            fleets.await_listing(emulator)
            fleets.create(emulator, 0, 4, first_octet=100)
            waiting.assert_silent()
            began = time.monotonic()
            emulator.cloud.heal()
            assert all(b"192.0.2.100" in reply for reply in waiting.hear())
            return waiting.last_heard - began, replica.peak_megabytes()


def _consul() -> tuple[float, float]:
    with peers.consul(b"") as consul:
        index = fetch(consul.url, peers.CATALOG).headers["X-Consul-Index"]
        with crowd(consul.port, WAITERS, get(f"{peers.CATALOG}?wait=300s&index={index}")) as waiting:
            consul.await_rest()
            waiting.assert_silent()
            began = time.monotonic()
            with ThreadPoolExecutor(1) as pool:  # its reply may come after those of the waiters
                registered = pool.submit(peers.register, consul, 0, "192.0.2.100")
                assert all(b"192.0.2.100" in reply for reply in waiting.hear())
            registered.result()
            return waiting.last_heard - began, consul.peak_megabytes()
