"""The programs under measurement: each on loopback, on a chosen core, and ended by its id."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.running import COMMAND, eventually, fetch

SERVER_CORE, LOAD_CORE = 0, 1

NO_GOOGLE = {"NO_GCE_CHECK": "true", "GCE_METADATA_HOST": "127.0.0.1:9", "GCE_METADATA_IP": "127.0.0.1:9"}


@dataclass(frozen=True)
class Running:
    pid: int
    port: int
    seconds_to_ready: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def family(self) -> list[int]:
        tasks = Path(f"/proc/{self.pid}/task").glob("*/children")
        return [self.pid, *(int(child) for task in tasks for child in task.read_text().split())]

    def cpu_seconds(self) -> float:
        """Of the threads that are alive."""
        stats = (stat for pid in self.family() for stat in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9

    def threads(self) -> int:
        return sum(len(list(Path(f"/proc/{pid}/task").iterdir())) for pid in self.family())

    def await_rest(self) -> None:
        """Return once the process has spent half a second nearly idle."""

        def resting() -> bool:
            before = self.cpu_seconds()
            time.sleep(0.5)
            return self.cpu_seconds() - before <= 0.025

        eventually(resting, timeout=120)

    def peak_megabytes(self) -> float:
        """The sum of each process's peak resident size. Pages that they share count twice."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.family())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def pinned(core: int, command: Sequence[object]) -> list[str]:
    return ["taskset", "-c", str(core), *map(str, command)]


@contextmanager
def running(command: Sequence[object], port: int, probe: str, core: int = SERVER_CORE) -> Iterator[Running]:
    began = time.monotonic()
    env = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")} | NO_GOOGLE
    process = subprocess.Popen(
        pinned(core, command), env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    def ready() -> bool:
        if process.poll() is not None:
            sys.exit(f"{command[0]} ended with status {process.returncode} before it was ready")
        try:
            return fetch(f"http://127.0.0.1:{port}", probe).status == 200
        except OSError:
            return False

    try:
        eventually(ready, timeout=120)
        yield Running(process.pid, port, time.monotonic() - began)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def service(*flags: object) -> Iterator[Running]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "serve", "--bind", f"127.0.0.1:{port}", "--state-dir", folder, *flags]
        with running(command, port, "/readyz") as replica:
            yield replica
