import contextlib
import os
import socket

import pytest

from tests.client.stand_ins import StandIn


@pytest.fixture
def dead_url():
    """A port that we hold and do not listen on, so it refuses and nobody else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _no_default_service(monkeypatch, dead_url):
    monkeypatch.setenv("TPU_DISCOVERY_URL", dead_url)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *settings: stack.enter_context(contextlib.closing(StandIn(*settings)))


@pytest.fixture
def setenv(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all
