import contextlib
import os
import shlex
import socket
import sys
from pathlib import Path

import pytest

import tpu_discovery
from tests.client.stand_ins import StandIn
from tpu_discovery._cli import main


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


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process; gives the exit code and both streams."""
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts the client's `tpu-discovery` on PATH, whether or not it is installed."""
    (folder := tmp_path / "bin").mkdir()
    script = folder / "tpu-discovery"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tpu_discovery "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(tpu_discovery.__file__).parents[1]), prepend=os.pathsep)
    return str(script)
