"""A replica in this process, behind a real socket, whose clock and refreshes a test can hold."""

import asyncio
import socket
import threading
import time

import uvloop

from tests.running import fetch
from tpu_discovery_service.fleet.snapshot import Timing
from tpu_discovery_service.front.policy import Policy
from tpu_discovery_service.serve.replica import Replica
from tpu_discovery_service.sources.google.cloud_tpu import CloudTpuSource
from tpu_discovery_service.sources.google.endpoint import Endpoint

PROJECT = "example-project"
ZONE = "us-central2-b"
OTHER_ZONE = "europe-west4-a"
TIMING = Timing(refresh=5, deadline=20, max_stale=300)


def node_name(name, zone=ZONE, project=PROJECT):
    return f"projects/{project}/locations/{zone}/nodes/{name}"


def cloud_source(url, zone=None, project=PROJECT):
    return CloudTpuSource(Endpoint.parse(url), project, zone)


class Rig:
    """With `polling`, the real loops run on the real clock. Without, nothing happens until the test says."""

    def __init__(self, *sources, timing=TIMING, polling=False, state_dir=None, **policy):
        self.now = 1000.0
        policy = Policy(**{"max_waiters": 1000, "max_connections": 2000} | policy)
        clock = time.monotonic if polling else lambda: self.now
        self.replica = Replica(sources, timing, policy, state_dir, clock, history_days=30)
        self._polling = polling
        self._on_disk = state_dir is not None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()), daemon=True)

    def __enter__(self):
        if self._polling:
            self.replica.refresher.start(timeout=30)
        self._thread.start()
        assert self._started.wait(30)
        return self

    def __exit__(self, *_):
        self.replica.stop()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)

    def refresh(self):
        for poller in self.replica.refresher.pollers.values():
            poller.refresh()
        self.replica.refresher.disk.flush(30)
        if not self._on_disk:  # the pages show an event only once it is written, which another thread does
            with self.replica.history.reading():
                pass
        return self

    def get(self, path, **options):
        return fetch(self.url, path, **options)

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        await self.replica.serve([self._listener], self._stop, self._started.set)
