"""Jobs of 2,304 to 23,040 hosts: all ask /env at once; and all wait on it until the TPU is preempted.

Each waiter takes a file descriptor. Where `ulimit -Hn` allows too few, the largest job that fits waits in
place of the largest, and the largest asks in two halves.
"""

import time

from . import jobs
from .crowd import Crowd, get, most_connections
from .job_watch import watch
from .rounds import Figures, alternate

_SIZES = (2304, 9216, 23040)


def measure() -> Figures:
    figures = {}
    for size in _SIZES:
        with jobs.ready(size) as job:
            seconds, cpu = alternate({"": lambda job=job: _ask(job)})[""]
            figures |= {
                f"{size:,} ask, last answer, s": seconds,
                f"{size:,} ask, CPU µs each": 1e6 * cpu / size,
                f"{size:,} ask, peak MB": job.replica.peak_megabytes(),
            }
    fitting = most_connections() // jobs.HOSTS_PER_SLICE * jobs.HOSTS_PER_SLICE
    for size in dict.fromkeys(min(each, fitting) for each in _SIZES):
        ready, lost, peak, *_ = watch("/env", size)
        figures |= {
            f"{size:,} wait, ready, last host, s": ready,
            f"{size:,} wait, preempted, last host, s": lost,
            f"{size:,} wait, peak MB": peak,
        }
    return figures


def _ask(job: jobs.Job) -> tuple[float, float]:
    size = len(job.hosts)
    step = size if size <= most_connections() else size // 2
    seconds = cpu = 0.0
    for first in range(0, size, step):
        job.replica.await_rest()
        with Crowd(job.replica.port, job.hosts[first : first + step]) as hosts:
            began, before = time.monotonic(), job.replica.cpu_seconds()
            hosts.send([get(jobs.ENV)] * step)
            replies = hosts.hear()
            seconds += hosts.last_heard - began
            cpu += job.replica.cpu_seconds() - before
        jobs.check(job, "/env", replies, first)
    return seconds, cpu
