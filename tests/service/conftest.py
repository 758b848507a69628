import gc
import http.client
from contextlib import ExitStack

import pytest
from werkzeug.routing import Rule

from tests.running import Reply, eventually, metric
from tests.service.rig import Rig, cloud_source
from tpu_discovery_service.emulator.server import Emulator


def _compile_when_used(_, append_unknown=True, compile_now=Rule._compile_builder):
    return lambda rule, *args, **values: compile_now(rule, append_unknown)(rule, *args, **values)


# Compiling each route for `url_for`, which nothing calls, is nine tenths of making an emulator or a replica.
Rule._compile_builder = _compile_when_used


def pytest_collection_finish():
    """Spare the collector from walking every module and test, which took a seventh of the CPU time."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


@pytest.fixture
def emulator():
    with Emulator() as running:
        yield running
        running.cloud.heal()


@pytest.fixture
def cloud(emulator):
    return emulator.cloud


@pytest.fixture(params=["grpc", "rest"])
def api_url(request, emulator):
    return emulator.grpc_url if request.param == "grpc" else emulator.url


@pytest.fixture
def start():
    """Start a rig on the given sources, to be stopped with the test."""
    with ExitStack() as stack:
        yield lambda *sources, **options: stack.enter_context(Rig(*sources, **options))


@pytest.fixture
def rig(start, emulator):
    """Every zone of one project, not yet listed."""
    return start(cloud_source(emulator.grpc_url))


@pytest.fixture
def park():
    """Send requests that must be held, and return a function for each that reads its reply."""

    def send(server, path, etag=None, count=1):
        before = metric(server.url, "tpu_discovery_waiters")
        connections = [http.client.HTTPConnection(server.url[7:], timeout=30) for _ in range(count)]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("GET", path, headers={"If-None-Match": etag} if etag else {})
        eventually(lambda: metric(server.url, "tpu_discovery_waiters") == before + count)
        return [lambda connection=connection: read(connection) for connection in connections]

    def read(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())

    with ExitStack() as stack:
        yield send
