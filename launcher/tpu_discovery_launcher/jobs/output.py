"""The workers' output: each line whole, after its worker's name, and optionally in a log for each."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from tpu_discovery import InvalidRequest
from tpu_discovery._jobs import JobWorker
from tpu_discovery._rules import terminal

STDOUT, STDERR = 1, 2


class Output(contextlib.ExitStack):
    """Closes its logs at the end of a `with` block. A full disk loses output, but does not end the job."""

    def __init__(
        self, workers: Sequence[JobWorker], log_dir: Path | None, on_closed: Callable[[], None]
    ) -> None:
        super().__init__()
        width = max(len(each.name) for each in workers)
        self._prefixes = {each.name: f"{each.name}:".ljust(width + 2).encode() for each in workers}
        self._on_closed = on_closed
        self._lock = threading.Lock()
        self._failed: set[str] = set()
        self._logs = {each.name: self._open(log_dir, each) for each in workers} if log_dir else {}
        self.callback(self._logs.clear)

    def write(self, worker: JobWorker, stream: int, lines: bytes) -> None:
        if not lines:
            return
        if not lines.endswith((b"\n", b"\r")):
            lines += b"\n"
        if log := self._logs.get(worker.name):
            self._write(log, lines, "a log")
        prefix = self._prefixes[worker.name]
        prefixed = prefix + prefix.join(lines.splitlines(keepends=True))
        with self._lock:
            self._write(stream, prefixed, "the output")

    def _open(self, folder: Path, worker: JobWorker) -> int:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return self.enter_context((folder / f"{worker.name}.log").open("ab", buffering=0)).fileno()
        except OSError as error:
            raise InvalidRequest(
                f"Cannot write {error.filename} ({error.strerror}). Check --log-dir."
            ) from None

    def _write(self, descriptor: int, data: bytes, what: str) -> None:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError as error:
            if what in self._failed:
                return
            self._failed.add(what)
            if isinstance(error, BrokenPipeError):
                self._on_closed()
            else:
                terminal.warn(f"The job runs on, but {what} cannot be written ({error.strerror}).")
