"""TPUs whose workers are loopback addresses, and real frameworks started on them."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

from tests.interop.machine import ROOT, environment, tool
from tests.running import Service, eventually
from tpu_discovery_service.emulator.server import Emulator

PROJECT, ZONE = "p", "us-central2-b"
EXAMPLES = ROOT / "examples"
PROGRAMS = Path(__file__).with_name("programs")
_PATIENCE = 240  # only ends a test that has already failed


def node(name):
    return f"projects/{PROJECT}/locations/{ZONE}/nodes/{name}"


def free_ports(count):
    """Free on every address, since the frameworks' servers bind the wildcard."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in held:
            each.bind(("", 0))
        return [each.getsockname()[1] for each in held]


def variables(**added):
    """A worker's environment. The metadata server's address is already a closed loopback port."""
    inherited = {
        name: value
        for name, value in environment().items()
        if not name.lower().endswith("_proxy") and not name.startswith(("JAX_", "PET_", "TF_", "XLA_"))
    }
    own = {
        "PYTHONPATH": str(ROOT / "clients/python"),
        "JAX_PLATFORMS": "cpu",
        "RES_OPTIONS": "attempts:0",  # torchrun looks up its peers' names, and glibc would ask a name server
    }
    return inherited | own | added


class Job:
    """One worker's command, with its output in files."""

    def __init__(self, command, env, folder):
        folder.mkdir()
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                command, env=env, cwd=folder, stdout=out, stderr=err, start_new_session=True
            )

    @property
    def output(self):
        return self._out.read_text()

    @property
    def errors(self):
        return self._err.read_text()

    def says(self, text, times=1):
        eventually(lambda: self.output.count(text) >= times or self.process.poll() is not None, _PATIENCE)
        assert self.output.count(text) >= times, self.errors

    def tells(self, text, times=1):
        """As `says`, for standard error."""
        eventually(lambda: self.errors.count(text) >= times or self.process.poll() is not None, _PATIENCE)
        assert self.errors.count(text) >= times, self.errors

    def ends(self, status=0):
        """Return the output of a job that exits with `status`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_PATIENCE)
        assert self.process.returncode == status, self.errors
        return self.output

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Cluster(contextlib.ExitStack):
    """The emulator, a service that lists it, and the jobs of one framework, for a `with` block."""

    def __init__(self, framework, folder):
        super().__init__()
        self.framework, self.python, self._folder = framework, tool(framework, "python"), folder
        self._started = 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            emulator = stack.enter_context(Emulator())
            source = ("--project", PROJECT, "--api-endpoint", emulator.grpc_url, "--refresh", 0.2)
            self.service = stack.enter_context(Service(*source))
            self.cloud = emulator.cloud
            self.push(stack.pop_all())
        return self

    def create(self, name, *addresses, **fields):
        self.cloud.create(node(name), addresses=addresses or None, **fields)
        self._await(name, "ready")

    def preempt(self, name):
        self.cloud.preempt(node(name))
        self._await(name, "gone")

    def start(self, *command, **added):
        self._started += 1
        env = variables(**{"TPU_DISCOVERY_URL": self.service.url, **added})
        job = Job([str(word) for word in command], env, self._folder / f"job-{self._started}")
        self.callback(job.stop)
        return job

    def exec(self, name, *arguments, **added):
        """`tpu-discovery exec`, from the client alone. The timeout allows for a machine busy with imports."""
        flags = ("--framework", self.framework, "--timeout", 60)
        return self.start(self.python, "-m", "tpu_discovery", "exec", name, *flags, *arguments, **added)

    def exec_on_each(self, count, name, *arguments, **added):
        """One command for every worker. Sharing a machine, they are told apart by TPU_WORKER_ID."""
        return [self.exec(name, *arguments, TPU_WORKER_ID=str(worker), **added) for worker in range(count)]

    def _await(self, name, status):
        eventually(lambda: self.service.get(f"/tpus/{name}").json.get("status") == status)
