"""Cached hits at 1,000 a second, with no refresh and while 64,000 endpoints refresh over gRPC."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from functools import partial

from tests.running import eventually, metric

from .processes import LOAD_CORE, pinned, service
from .rounds import Figures, alternate

_REQUESTS = 6000
_SETTINGS = {
    "no refresh": ["--refresh", 3000, "--max-stale", 6000],
    "refresh every 5 s": [],
    # At the default interval too few requests meet a refresh for it to show in the p99.
    "refresh every 0.1 s": ["--refresh", 0.1],
}


def measure() -> Figures:
    from . import fleets  # the pacing process does without Google's libraries

    def run(flags: list[object]) -> list[float]:
        with service(*fleets.flags(emulator), *flags) as replica:
            # Its own process, so that the emulator's work does not hold its interpreter.
            command = [sys.executable, "-m", __name__, replica.port, fleets.endpoints_path(1)]
            calls = f'tpu_discovery_upstream_calls_total{{scope="{fleets.SCOPE}"}}'
            before = eventually(lambda: metric(replica.url, calls))
            delays = json.loads(subprocess.check_output(pinned(LOAD_CORE, command)))
            return [*delays, metric(replica.url, calls) - before]

    figures = {}
    with fleets.fleet(1000, 64) as emulator, fleets.churning(emulator, 64):
        _yield_to_the_pacer()
        for name, (p99, most, listings) in alternate(
            {n: partial(run, flags) for n, flags in _SETTINGS.items()}
        ).items():
            figures |= {f"{name}, p99 ms": p99, f"{name}, longest ms": most, f"{name}, listings": listings}
    return figures


def _yield_to_the_pacer() -> None:
    """The emulator shares the load core, and its work must not pass for the service's delay."""
    for thread in map(int, os.listdir("/proc/self/task")):
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def _pace(port: int, path: str) -> list[float]:
    """Each delay counts from when its request was due, so a stall counts against all that it holds up."""
    request = f"GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n".encode()
    delays = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request)
        connection.recv(65536)
        began = time.monotonic()
        for index in range(_REQUESTS):
            due = began + index / 1000
            time.sleep(max(0, due - time.monotonic()))
            connection.sendall(request)
            reply = connection.recv(65536)
            delays.append(1000 * (time.monotonic() - due))
            assert reply.startswith(b"HTTP/1.1 200")
            assert reply.endswith(b"}\n")
    return [statistics.quantiles(delays, n=100)[98], max(delays)]


if __name__ == "__main__":
    print(json.dumps(_pace(int(sys.argv[1]), sys.argv[2])))
