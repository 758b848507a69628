"""Calls to the API while 1 client, and then 10,000, keep asking for a known name."""

import time

from . import fleets
from .crowd import crowd, get
from .processes import service
from .rounds import Figures

# From the start of a listing, this holds two more at the default interval, whatever the jitter.
_WINDOW = 12


def measure() -> Figures:
    figures, request = {}, get(fleets.endpoints_path(0))
    with fleets.fleet(1, 4) as emulator, service(*fleets.flags(emulator)) as replica:
        for clients in (1, 10_000):
            with crowd(replica.port, clients, request) as asking:
                asking.hear()
                before = fleets.await_listing(emulator)
                deadline, requests = time.monotonic() + _WINDOW, 0
                while time.monotonic() < deadline:
                    asking.send([request] * clients)
                    assert all(b"192.0.2.2" in reply for reply in asking.hear())
                    requests += clients
                figures[f"{clients:,} asking, requests"] = requests
                figures[f"{clients:,} asking, listings"] = fleets.listings(emulator) - before
    return figures
