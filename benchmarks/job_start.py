"""9,216 hosts, in 144 slices of 64, each ask their own question at once.

CPU is the server's, for each host. Every reply is checked.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tpu_discovery import Client

from . import jobs
from .bystander import bystander
from .crowd import Crowd, get
from .rounds import Figures, alternate

HOSTS = 9216
_CLIENTS = 8

_QUESTIONS: dict[str, Callable[[int], bytes]] = {
    "/master": lambda rank: get(jobs.MASTER),
    "/whoami": lambda rank: get("/whoami"),
    "/env?rank=": lambda rank: get(f"{jobs.ENV}&rank={rank}"),
    "/env by address": lambda rank: get(jobs.ENV),
    # What a Client with no name asks, in turn. The second is every worker's address, about 170 kB.
    "/whoami, fresh": lambda rank: get("/whoami", "Prefer: fresh\r\n"),
    "/endpoints": lambda rank: get(f"/tpus/{jobs.NAME}/endpoints"),
}


def measure() -> Figures:
    figures = {}
    with jobs.ready(HOSTS) as job:
        requests = {name: list(map(question, range(HOSTS))) for name, question in _QUESTIONS.items()}
        results = alternate({name: partial(_burst, job, name, each) for name, each in requests.items()})
        for name, (seconds, connecting, connected) in results.items():
            figures |= {
                f"{name}, last answer, s": seconds,
                f"{name}, new connections, CPU µs": 1e6 * connecting,
                f"{name}, new connections, CPU against /master": connecting / results["/master"][1],
                f"{name}, kept alive, CPU µs": 1e6 * connected,
                f"{name}, kept alive, CPU against /master": connected / results["/master"][2],
            }
        # These add CPU of their own, so they join a round that is not timed.
        for name, each in requests.items():
            job.replica.await_rest()
            with bystander(job.replica.url, [jobs.UNCACHED, "/healthz"]) as longest:
                figures[f"{name}, a Client's launch meanwhile, longest, s"] = _with_clients(job, name, each)
            figures[f"{name}, uncached look-up or /healthz meanwhile, longest, s"] = max(longest.values())
        return figures | {"peak MB": job.replica.peak_megabytes()}


def _burst(job: jobs.Job, route: str, requests: Sequence[bytes]) -> tuple[float, float, float]:
    """The seconds to the last answer; and the CPU for each host, on new connections and then on the same."""
    job.replica.await_rest()
    cpu = [job.replica.cpu_seconds()]
    with Crowd(job.replica.port, job.hosts) as hosts:
        began = time.monotonic()
        for _ in range(2):
            hosts.send(requests)
            replies = hosts.hear()
            cpu.append(job.replica.cpu_seconds())
            if len(cpu) == 2:
                seconds = hosts.last_heard - began
            jobs.check(job, route, replies)
    return seconds, (cpu[1] - cpu[0]) / HOSTS, (cpu[2] - cpu[1]) / HOSTS


def _with_clients(job: jobs.Job, route: str, requests: Sequence[bytes]) -> float:
    def launch(rank: int) -> float:
        time.sleep(0.5 * rank / HOSTS)  # spread over the time that the crowd takes to connect
        began = time.monotonic()
        with Client(job.replica.url, fallback=False) as client:
            jobs.check_variables(job, rank, client.env(jobs.NAME, framework="jax", rank=rank))
        return time.monotonic() - began

    with Crowd(job.replica.port, job.hosts) as hosts, ThreadPoolExecutor(_CLIENTS) as pool:
        launches = pool.map(launch, range(0, HOSTS, HOSTS // _CLIENTS))
        hosts.send(requests)
        jobs.check(job, route, hosts.hear())
        return max(launches)
