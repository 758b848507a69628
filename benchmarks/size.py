"""Start-up time, import time and memory."""

import statistics
import subprocess
import sys
import time

from tests.running import fetch

from . import fleets
from .processes import service
from .rounds import Figures

_IMPORT = "import time; began = time.perf_counter(); import tpu_discovery; print(time.perf_counter() - began)"


def measure() -> Figures:
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(15)]
    return {
        "client import, ms": 1000 * statistics.median(imports),
        "demo start to ready, s": statistics.median(_start_demo() for _ in range(5)),
        "1,000 TPUs of 64 workers, peak MB": _memory(),
    }


def _start_demo() -> float:
    with service("--demo") as replica:
        return replica.seconds_to_ready


def _memory() -> float:
    """With every route of every TPU in the cache, over several refreshes."""
    with fleets.fleet(1000, 64) as emulator, service(*fleets.flags(emulator), "--refresh", 1) as replica:
        routes = ("", "/master", "/endpoints", "/cluster-spec")
        paths = [f"/tpus/{fleets.tpu_name(index)}{route}" for index in range(1000) for route in routes]
        assert {fetch(replica.url, path).status for path in ["/tpus", *paths]} == {200}
        time.sleep(5)
        return replica.peak_megabytes()
