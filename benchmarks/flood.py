"""Mistyped names for a minute, from 64 connections: one name repeated, or a new one each time."""

import time

from . import fleets, wrk
from .bystander import bystander
from .processes import service
from .rounds import Figures

_SECONDS = 60
_UNCACHED = fleets.endpoints_path(0) + "?max_age={}"
_WATCHED = {"cached hit": fleets.endpoints_path(0), "uncached look-up": _UNCACHED, "/healthz": "/healthz"}


def measure() -> Figures:
    figures = {}
    for load in ("idle", "one name", "new names"):
        with fleets.fleet(100, 4) as emulator, service(*fleets.flags(emulator)) as replica:
            before = sum(emulator.cloud.calls().values())
            if load == "idle":
                time.sleep(_SECONDS)
            else:
                with bystander(replica.url, list(_WATCHED.values())) as longest:
                    rate = wrk.flood(replica.url, _SECONDS, repeat=load == "one name")
                figures |= {f"{load}, a second": rate, f"{load}, peak MB": replica.peak_megabytes()}
                figures |= {f"{load}, {name}, longest, s": longest[path] for name, path in _WATCHED.items()}
            figures[f"{load}, calls to the API"] = sum(emulator.cloud.calls().values()) - before
    return figures
