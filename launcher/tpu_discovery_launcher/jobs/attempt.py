"""One run of a job on one TPU: connect to every worker, start them together, and stop them together."""

import contextlib
import math
import resource
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from tpu_discovery import Cancelled, DiscoveryError
from tpu_discovery._jobs import JobWorker, LossWatch
from tpu_discovery._rules import signals, terminal

from .connection import DONE, HEARTBEAT, START, Connection, Program, Report
from .output import Output
from .ssh import FAILED, Ssh

_HANDSHAKES = 64  # at once; more would only make each one slower, until they time out
_FILES_PER_WORKER = 6
_STOP_SECONDS = 10.0  # beyond the grace period: a worker's SIGKILL, and the way back
_LINGER = 8.0  # for a listing after a failure; more than the default time between them
_SHUT_DOWN = (128 + signal.SIGHUP, 128 + signal.SIGTERM, FAILED)  # how a job ends as its host goes down


@dataclass(frozen=True)
class WorkerFailure:
    """The first thing to go wrong on a worker."""

    status: int
    message: str
    of_program: bool = False


@dataclass(frozen=True)
class Outcome:
    """All three are None if the job succeeded. A failure may come with the loss that caused it."""

    failure: WorkerFailure | None = None
    loss: DiscoveryError | None = None
    signal: int | None = None


class Attempt:
    """Threads and signal handlers only put events on a queue, and the main thread acts on them."""

    def __init__(self, workers: Sequence[JobWorker], program: Program, watcher: LossWatch) -> None:
        self._workers = workers
        self._program = program
        self._watcher = watcher
        self._events: SimpleQueue[Report | DiscoveryError | int | None] = SimpleQueue()
        self._connections: dict[str, Connection] = {}
        self._ready: set[str] = set()
        self._succeeded: set[str] = set()
        self._closed: set[str] = set()
        self._confirmed: set[str] = set()  # the workers that have carried out their last order
        self._retried = self._started = self._ending = False
        self._failure: WorkerFailure | None = None
        self._loss: DiscoveryError | None = None
        self._signals: list[int] = []
        self._progress = terminal.Progress("connecting")

    def run(self, ssh: Ssh, log_dir: Path | None) -> Outcome:
        """Return once the job has ended everywhere. The caller cancels the watcher."""
        _allow_files(_FILES_PER_WORKER * len(self._workers))
        with ThreadPoolExecutor(_HANDSHAKES) as pool:  # ssh reads the user's config for each
            lines = list(
                pool.map(lambda each: ssh.shell(each, self._program.heartbeat_timeout), self._workers)
            )
        handshakes = threading.Semaphore(_HANDSHAKES)
        output = Output(self._workers, log_dir, lambda: self._events.put(signal.SIGPIPE))
        with output, signals.handled(signals.ending(), self._on_signal), contextlib.ExitStack() as stack:
            for worker, line in zip(self._workers, lines, strict=True):
                connection = Connection(worker, line, self._program, output, self._events.put, handshakes)
                self._connections[worker.name] = connection
                stack.callback(connection.close)
                connection.open()
            self._in_background(self._watcher.wait)
            if self._connect() and self._follow():
                self._finish()
                return Outcome(signal=next(iter(self._signals), None))
            self._stop()
            if not (self._loss or self._signals):
                self._check_for_loss()
            self._warn_of_unconfirmed()
        return Outcome(self._failure, self._loss, next(iter(self._signals), None))

    def _on_signal(self, number: int) -> None:
        """A second one ends this process, even if it is stuck on its output. The workers need no help."""
        signal.signal(number, signal.SIG_DFL)
        self._events.put(number)

    def _connect(self) -> bool:
        count = len(self._workers)
        with self._progress:
            self._progress.step(f"to {_count(count)}")
            self._wait(lambda: len(self._ready) == count or self._troubled(), self._program.connect_timeout)
        if len(self._ready) < count and not self._troubled():
            worker = next(each for each in self._workers if each.name not in self._ready)
            said = self._connections[worker.name].last_words or "There was no answer."
            self._fail_to_connect(worker, f"{said} {_count(count - len(self._ready))} could not be reached.")
        return not self._troubled()

    def _follow(self) -> bool:
        def all_succeeded() -> bool:
            return len(self._succeeded) == len(self._workers)

        self._started = True
        self._send(START)
        while not self._wait(
            lambda: all_succeeded() or self._troubled(), self._program.heartbeat_timeout / 8
        ):
            self._send(HEARTBEAT)
        return all_succeeded()

    def _finish(self) -> None:
        """Wait for the last of the output, however slowly it is read."""
        self._ending = True
        self._send(DONE)
        self._wait(lambda: self._all_closed() or bool(self._signals), math.inf)

    def _stop(self) -> None:
        self._ending = True
        for connection in self._connections.values():
            connection.stop()
        if self._started:
            cause = self._failure.message if self._failure else "The TPU is lost." if self._loss else ""
            terminal.tell(f"{cause} Stopping the job, by force after {self._program.grace:g} s.".lstrip())
        signalled = len(self._signals)
        self._wait(
            lambda: self._all_closed() or len(self._signals) > signalled, self._program.grace + _STOP_SECONDS
        )

    def _warn_of_unconfirmed(self) -> None:
        if (silent := self._unconfirmed()) and not self._loss:
            terminal.warn(
                f"No word from {_some(silent)} that the job has stopped. A worker that is up stops it by "
                f"itself within {self._program.heartbeat_timeout + self._program.grace:g} s."
            )

    def _check_for_loss(self) -> None:
        """A job often dies before its preemption is listed. A host that has vanished is given longer."""
        assert self._failure
        began = time.monotonic()
        asking = self._in_background(lambda: self._watcher.check(_LINGER))
        self._wait(lambda: bool(self._loss or self._signals) or asking.is_set(), _LINGER + _STOP_SECONDS)
        suspect = self._started and self._failure.status in _SHUT_DOWN

        def settled() -> bool:
            return bool(self._loss or self._signals) or not (suspect or self._unconfirmed())

        if not settled():
            with terminal.Progress("waiting") as progress:
                progress.step(f"up to {self._program.heartbeat_timeout:g} s, to hear whether the TPU is lost")
                self._wait(settled, began + self._program.heartbeat_timeout - time.monotonic())

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with contextlib.suppress(Empty):
                # Python runs a signal's handler only when this thread wakes.
                event = self._events.get(timeout=min(left, 0.25))
                if isinstance(event, Report):
                    self._note(event)
                elif isinstance(event, DiscoveryError):
                    self._loss = self._loss or event
                elif event is not None:
                    self._signals.append(event)
        return True

    def _note(self, report: Report) -> None:
        worker, name = report.worker, report.worker.name
        if report.kind in ("end", "dropped"):
            self._closed.add(name)
        if report.kind == "end":
            self._confirmed.add(name)
        if report.kind == "left":
            terminal.warn(f"These processes on {name} could not be ended: {report.detail}.")
        elif self._ending or name in self._succeeded:
            pass
        elif report.kind == "ready":
            self._ready.add(name)
            self._progress.count = f"({len(self._ready)} ready)"
        elif report.kind == "retrying":
            self._note_retry(name, report.detail)
        elif report.kind == "exit":
            self._note_exit(name, int(report.detail))
        elif report.kind == "stopped":
            cause = "its connection was silent for too long, or it is shutting down"
            self._fail(WorkerFailure(FAILED, f"{name} stopped the job: {cause}."))
        elif not self._started:
            self._fail_to_connect(worker, report.detail or "The connection closed.")
        else:
            self._fail(WorkerFailure(FAILED, f"The connection to {name} ({worker.address}) dropped."))

    def _note_retry(self, name: str, cause: str) -> None:
        if not self._retried:
            self._retried = True
            self._progress.tell(f"{name}: {cause} Trying for up to {self._program.connect_timeout:g} s.")

    def _note_exit(self, name: str, status: int) -> None:
        if status == 0:
            self._succeeded.add(name)
            return
        cause = f" ({signal.Signals(status - 128).name})" if status - 128 in list(signal.Signals) else ""
        is_script = status == 127 and " " in self._program.command[0]
        fix = " For a shell's command line, write `-- sh -c '...'`." if is_script else ""
        self._fail(
            WorkerFailure(status, f"{name} failed first, with status {status}{cause}.{fix}", of_program=True)
        )

    def _fail_to_connect(self, worker: JobWorker, cause: str) -> None:
        fix = "Check --user, --network and your ssh config. Nothing was started."
        self._fail(
            WorkerFailure(FAILED, f"Cannot connect to {worker.name} ({worker.address}): {cause} {fix}")
        )

    def _fail(self, failure: WorkerFailure) -> None:
        self._failure = self._failure or failure

    def _troubled(self) -> bool:
        return bool(self._failure or self._loss or self._signals)

    def _all_closed(self) -> bool:
        return len(self._closed) == len(self._workers)

    def _unconfirmed(self) -> list[str]:
        return [name for name in self._connections if self._started and name not in self._confirmed]

    def _send(self, order: bytes) -> None:
        for connection in self._connections.values():
            connection.send(order)

    def _in_background(self, find_loss: Callable[[], DiscoveryError | None]) -> threading.Event:
        """Return an event that is set once the search has found no loss."""
        over = threading.Event()

        def report() -> None:
            with contextlib.suppress(Cancelled):
                if (loss := find_loss()) is None:
                    over.set()
                self._events.put(loss)

        threading.Thread(target=report, name="tpu-discovery-watch", daemon=True).start()
        return over


def _allow_files(count: int) -> None:
    """The usual soft limits, 256 and 1,024, are too low for a large TPU."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256 if hard == resource.RLIM_INFINITY else min(count + 256, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _count(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
