"""An emulator for each test, and Google's own client connected to it."""

import grpc
import pytest
import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport

from tpu_discovery_service.emulator.cloud import Cloud
from tpu_discovery_service.emulator.server import Emulator


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def emulator(request):
    """Runs on real time, unless the test asks for `clock`."""
    cloud = Cloud(request.getfixturevalue("clock")) if "clock" in request.fixturenames else None
    with Emulator(cloud=cloud) as running:
        yield running


@pytest.fixture
def cloud(emulator):
    return emulator.cloud


@pytest.fixture(params=["rest", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def client(emulator, transport):
    if transport == "rest":
        options = {"api_endpoint": emulator.url}
        made = tpu_v2.TpuClient(transport="rest", credentials=AnonymousCredentials(), client_options=options)
    else:
        channel = grpc.insecure_channel(emulator.grpc_url.removeprefix("grpc://"))
        made = tpu_v2.TpuClient(transport=TpuGrpcTransport(channel=channel))
    with made:
        yield made


@pytest.fixture
def http(emulator):
    def send(method, path, **options):
        return requests.request(method, emulator.url + path, timeout=30, **options)

    return send
