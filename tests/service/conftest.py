from contextlib import ExitStack

import pytest

from tests.service.rig import Rig, cloud_source
from tpu_discovery_service.emulator.server import Emulator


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
