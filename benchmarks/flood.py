"""Cached hits and probes while 64 connections ask for one unknown name after another."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.running import fetch

from . import fleets, wrk
from .processes import service
from .rounds import Figures

_SECONDS = 20


def measure() -> Figures:
    paths = {"cached hit": fleets.endpoints_path(0), "/healthz": "/healthz"}
    delays: dict[str, list[float]] = {name: [] for name in paths}
    with (
        fleets.fleet(100, 4) as emulator,
        service(*fleets.flags(emulator)) as replica,
        ThreadPoolExecutor(1) as pool,
    ):
        before = fleets.listings(emulator)
        flood = pool.submit(wrk.flood, replica.url, _SECONDS)
        while not flood.done():
            for name, path in paths.items():
                began = time.perf_counter()
                assert fetch(replica.url, path).status == 200
                delays[name].append(1000 * (time.perf_counter() - began))
            time.sleep(0.02)
        return {
            "unknown names, a second": flood.result(),
            "listings": fleets.listings(emulator) - before,
            "peak MB": replica.peak_megabytes(),
        } | {f"{name}, p99 ms": statistics.quantiles(times, n=100)[98] for name, times in delays.items()}
