"""The fleet behind released_history.sqlite3.gz, which commit 1d755ad wrote. That file stays as it is.

It was made by running this module with that commit's `service` and `clients/python` on PYTHONPATH.
"""

import gzip
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from tpu_discovery_service.fleet.node import Node
from tpu_discovery_service.fleet.queued_resource import QueuedResource
from tpu_discovery_service.fleet.scope import Kind, Reading, Scope
from tpu_discovery_service.fleet.snapshot import Timing
from tpu_discovery_service.fleet.tpu import Worker
from tpu_discovery_service.refresh.refresher import Refresher
from tpu_discovery_service.sources import SourceError

FILE = Path(__file__).with_name("released_history.sqlite3.gz")
SOURCE, PROJECT = "cloud-tpu", "example-project"


class Fleet:
    def __init__(self):
        self.now, self.failing = 1_798_000_000.0, None
        self._listed, self._created = {"nodes": {}, "queue": {}}, {}

    def steps(self):
        """Yield when a refresh is due. They are a minute apart."""
        self.request("older", "FAILED", "job")
        yield
        self.now += 60
        self.request("a", "ACTIVE", "job")
        self.node("job", "READY", "a")
        yield
        self.now += 60
        self.request("a", "SUSPENDED", "job")
        del self._listed["nodes"]["job"]
        yield
        self.now += 60
        self.request("b", "ACTIVE", "job")
        self.node("job", "READY", "b")
        self.request("pair", "ACTIVE", "pair-0", "pair-1")
        self.node("pair-0", "READY", "pair")
        self.node("pair-1", "READY", "pair")
        self.node("steady", "READY")
        self.request("waits", "WAITING_FOR_RESOURCES")
        yield
        self.now += 60
        self.request("rival", "WAITING_FOR_RESOURCES", "job")
        self.request("first", "FAILED", "twice")
        self.request("failing", "SUSPENDING")
        self.node("going", "DELETING")
        self.node("lost", "PREEMPTED")
        yield
        self.now += 60
        self.request("again", "WAITING_FOR_RESOURCES", "lost")
        self.request("second", "FAILED", "twice")
        yield

    def node(self, name, state, request=None):
        node = self._node(name, state, ("node", name, request), request=request)
        self._listed["nodes"][name] = [node.to_tpu(SOURCE)]

    def request(self, name, state, *names):
        nodes = [self._node(each, state, name, endpoints=()) for each in names or [name]]
        request = QueuedResource(name=name, state=state, initiator="SERVICE", nodes=nodes)
        self._listed["queue"][name] = request.placeholders(SOURCE)

    def sources(self):
        def source(name, kind):
            def read(_timeout):
                if self.failing == name:
                    raise SourceError("An outage.")
                return Reading(tuple(tpu for tpus in self._listed[name].values() for tpu in tpus))

            return SimpleNamespace(
                scope=Scope(name=name, source=SOURCE, project=PROJECT, kind=kind), read=read
            )

        return source("nodes", Kind.LIVE), source("queue", Kind.QUEUE)

    def _node(self, name, state, key, **fields):
        created = self._created.setdefault(key, time.strftime("%FT%TZ", time.gmtime(self.now)))
        fields = {
            "endpoints": (Worker("192.0.2.1", 8470),),
            "accelerator_type": "v4-8",
            "spot": True,
        } | fields
        return Node(name=name, project=PROJECT, zone="us-central2-b", state=state, created=created, **fields)


def record():
    fleet = Fleet()
    time.time = lambda: fleet.now
    with tempfile.TemporaryDirectory() as folder:
        timing = Timing(refresh=60, deadline=20, max_stale=300)
        refresher = Refresher(fleet.sources(), timing, CollectorRegistry(), state_dir=Path(folder))
        for _ in fleet.steps():
            for poller in reversed(refresher.pollers.values()):
                poller.refresh()
        refresher.stop()
        FILE.write_bytes(gzip.compress(Path(folder, "history.sqlite3").read_bytes(), mtime=0))


if __name__ == "__main__":
    record()
