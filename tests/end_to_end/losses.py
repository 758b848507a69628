"""Lets a test of a loss go on as soon as the job has decided, in place of waiting out real time."""

from dataclasses import replace

from tests.running import eventually, metric

_DESCRIBED = 'tpu_discovery_requests_total{route="/tpus/{name}",status="200"}'


def backdated(*sources):
    """Make the sources' listings two seconds old, until the first change to their TPUs.

    Age is in whole seconds. Without this, no listing would seem newer than a job in its first two seconds.
    """
    first, changed = {}, []

    def backdate(index, read):
        def read_backdated(timeout):
            reading = read(timeout)
            if first.setdefault(index, reading.tpus) != reading.tpus:
                changed.append(index)
            return reading if changed else replace(reading, age=2)

        return read_backdated

    for index, source in enumerate(sources):
        source.read = backdate(index, source.read)
    return sources


def await_watch(url):
    eventually(lambda: metric(url, "tpu_discovery_waiters"))


def assert_outlives(job, url, change):
    """Make a change that gives a new generation, and see the job look into it and go back to its watch."""
    await_watch(url)
    before = metric(url, _DESCRIBED)
    result = change()
    eventually(lambda: metric(url, _DESCRIBED) > before or job.poll() is not None)
    eventually(lambda: metric(url, "tpu_discovery_waiters") or job.poll() is not None)
    assert job.poll() is None
    return result
