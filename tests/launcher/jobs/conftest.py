"""A service that lists the emulator, and workers that are folders, reached through the stand-in bin/ssh."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import COMMAND, eventually
from tests.service.rig import Rig, cloud_source, node_name
from tpu_discovery_service.emulator.server import Emulator
from tpu_discovery_service.fleet.snapshot import Timing


class Command:
    """A running `tpu-discovery`, with its output in files."""

    def __init__(self, arguments, folder):
        self._output, self._errors = folder / "output", folder / "errors"
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [COMMAND, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=folder,
                start_new_session=True,
            )

    @property
    def lines(self):
        return sorted(self._output.read_text().splitlines())

    @property
    def errors(self):
        return self._errors.read_text()

    def says(self, text, times=1):
        def said():
            return (self._output.read_text() + self.errors).count(text) >= times

        eventually(lambda: said() or self.process.poll() is not None)
        assert said(), self.errors
        return self

    def ends(self, status=0):
        assert self.process.wait(60) == status, self.errors
        return self


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        emulator = self.enter_context(Emulator())
        timing = Timing(refresh=0.1, deadline=20, max_stale=300)
        self.service = self.enter_context(Rig(cloud_source(emulator.grpc_url), timing=timing, polling=True))
        self.cloud = emulator.cloud

    def create(self, *addresses, name="train", **fields):
        """Create a TPU whose hosts are up, and return their home folders."""
        homes = [self.home(address) for address in addresses]
        for home in homes:
            home.mkdir()
        self.cloud.create(node_name(name), addresses=addresses, **fields)
        return homes

    def home(self, address):
        return self._folder / address

    def start(self, *arguments):
        command = Command(arguments, self._folder)
        self.callback(command.process.wait)
        self.callback(command.process.kill)  # its workers then stop the job
        return command


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the worker's part needs Linux")
    monkeypatch.setenv("PATH", str(Path(__file__).with_name("bin")), prepend=os.pathsep)
    monkeypatch.setenv("HOSTS", str(tmp_path))
    with Cluster(tmp_path) as running:
        monkeypatch.setenv("TPU_DISCOVERY_URL", running.service.url)
        # A shell has its background commands ignore SIGINT, and `run` would inherit that from the tests.
        running.callback(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        yield running
