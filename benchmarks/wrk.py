"""One run of wrk at 64 connections, from the load core."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from .peers import program
from .processes import LOAD_CORE, pinned

SECONDS = 4

_REPORT = """
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("[%f, %f, %d]\\n", summary.requests * 1e6 / summary.duration,
    latency:percentile(99) / 1000, e.connect + e.read + e.write + e.status + e.timeout))
end
"""
_AT_RANDOM = """
local requests = {}
function init() for i, path in ipairs({PATHS}) do requests[i] = wrk.format("GET", path) end end
function request() return requests[math.random(#requests)] end
"""


class Result(NamedTuple):
    rate: float
    p99_ms: float


def run(url: str, *, paths: Sequence[str] = (), reconnect: bool = False, seconds: int = SECONDS) -> Result:
    """Any error or status other than 2xx and 3xx spoils the run."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_REPORT + (_AT_RANDOM.replace("PATHS", json.dumps(paths)[1:-1]) if paths else ""))
        script.flush()
        flags = ["-t1", "-c64", f"-d{seconds}s", "-s", script.name, *["-H", "Connection: close"] * reconnect]
        output = subprocess.check_output(pinned(LOAD_CORE, [program("wrk"), *flags, url]), text=True)
    rate, p99_ms, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise RuntimeError(f"wrk met {errors} errors:\n{output}")
    return Result(rate, p99_ms)
