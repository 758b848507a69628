"""9,216 hosts wait for their TPU, hear that it is ready, and then that it is preempted.

The clock starts when the server is told: for etcd at the write, and for the service when the emulator lets go
the listing that has the change. CPU is the server's, for each host, and includes reading that listing.
"""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.running import fetch
from tpu_discovery import Client

from . import etcd, jobs
from .bystander import bystander
from .crowd import Crowd, get
from .job_start import HOSTS
from .processes import Running
from .rounds import Figures, alternate

_IDLE_SECONDS = 10
_CLIENTS = 8
_PATHS = {"/env": f"{jobs.ENV}&wait=300", "/whoami": "/whoami?wait=300"}
_LOST = {"/env": b"HTTP/1.1 410", "/whoami": b"HTTP/1.1 404"}
_FIGURES = ("ready, last host, s", "preempted, last host, s", "peak MB", "idle, % of a core")
_OWN_FIGURES = (
    "ready, CPU against /master",
    "preempted, CPU against /master",
    "uncached look-up, longest, s",
    "/healthz, longest, s",
)


def measure() -> Figures:
    # Values of about the size of a host's answer from each route.
    etcds = {f"etcd, {size:,} bytes": partial(_etcd, size) for size in (1000, 90)}
    results = alternate({route: partial(watch, route, HOSTS) for route in _PATHS} | etcds)
    return {
        f"{name}, {label}": value
        for name, values in results.items()
        for label, value in zip(_FIGURES + _OWN_FIGURES, values, strict=False)
    }


def watch(route: str, count: int) -> tuple[float, ...]:
    with (
        jobs.queued(count) as job,
        Crowd(job.replica.port, job.hosts) as hosts,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        client, path = Client(job.replica.url, fallback=False), _PATHS[route]

        def tell(change: Callable[[], None]) -> tuple[list[bytes], float, float]:
            with job.between_listings():
                change()
                hosts.assert_silent()
                began, cpu = time.monotonic(), job.replica.cpu_seconds()
            replies = hosts.hear()
            return replies, hosts.last_heard - began, job.replica.cpu_seconds() - cpu

        with bystander(job.replica.url, [jobs.UNCACHED, "/healthz"]) as first:
            resolved = [pool.submit(client.resolve, jobs.NAME, wait=120) for _ in range(_CLIENTS)]
            hosts.send([get(path)] * count)
            job.await_waiters(count + _CLIENTS)
            replies, ready, ready_cpu = tell(job.provision)
        jobs.check(job, route, replies)
        assert all(len(each.result().endpoints) == count for each in resolved)
        tags = (re.search(rb"ETag: (.*)\r", reply)[1].decode() for reply in replies)
        hosts.send([get(path, f"If-None-Match: {tag}\r\n") for tag in tags])
        job.await_waiters(count)
        job.replica.await_rest()
        idle = _idle(job.replica)
        with bystander(job.replica.url, [jobs.UNCACHED, "/healthz"]) as second:
            # One slice ends the job, but /whoami changes only for the hosts of a slice that is gone.
            slices = 1 if route == "/env" else count // jobs.HOSTS_PER_SLICE
            replies, lost, lost_cpu = tell(partial(job.preempt, slices))
        assert all(reply.startswith(_LOST[route]) for reply in replies)
        peak, shared_cpu = job.replica.peak_megabytes(), _shared_cpu(job, hosts)
        longest = (max(first[each], second[each]) for each in first)
        return ready, lost, peak, idle, ready_cpu / shared_cpu, lost_cpu / shared_cpu, *longest


def _shared_cpu(job: jobs.Job, hosts: Crowd) -> float:
    """For as many requests for /master, on the connections that the hosts have."""
    job.provision()
    assert fetch(job.replica.url, f"{jobs.MASTER}?fresh=true&wait=60").status == 200
    job.replica.await_rest()
    before = job.replica.cpu_seconds()
    hosts.send([get(jobs.MASTER)] * len(job.hosts))
    replies = hosts.hear()
    spent = job.replica.cpu_seconds() - before
    jobs.check(job, "/master", replies)
    return spent


def _idle(server: Running) -> float:
    before = server.cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    return 100 * (server.cpu_seconds() - before) / _IDLE_SECONDS


def _etcd(size: int) -> tuple[float, ...]:
    """Each host watches a key of its own. One transaction writes them all, and one deletes them."""
    keys = [b"/job/%05d" % rank for rank in range(HOSTS)]
    value = b"variables " * (size // 10)
    with etcd.server(HOSTS) as server, Crowd(server.port, [""] * HOSTS) as hosts:

        def tell(write: Callable[[], None]) -> tuple[list[bytes], float]:
            server.await_rest()
            hosts.assert_silent()
            began = time.monotonic()
            with ThreadPoolExecutor(1) as pool:  # its reply may come after those of the watchers
                written = pool.submit(write)
                events = hosts.hear(etcd.has_message)
            written.result()
            assert all(key in event for key, event in zip(keys, events, strict=True))
            return events, hosts.last_heard - began

        hosts.send(list(map(etcd.watch, keys)))
        hosts.hear(etcd.has_message)
        events, ready = tell(etcd.putter(server, keys, value))
        assert all(value in event for event in events)
        server.await_rest()
        idle = _idle(server)
        _, lost = tell(partial(etcd.delete, server, b"/job/", b"/job0"))
        return ready, lost, server.peak_megabytes(), idle
