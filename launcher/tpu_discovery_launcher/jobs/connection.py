"""One worker's ssh connection: it talks to worker.sh, and passes on the job's output.

The job starts only on an order that is sent once, to a connection that has reported `ready`. So a connection
that fails before that can be tried again, and no command runs twice.
"""

import contextlib
import math
import os
import random
import re
import secrets
import selectors
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tpu_discovery._jobs import JobWorker
from tpu_discovery._rules import frameworks
from tpu_discovery._rules.backoff import backoff

from . import ssh
from .output import STDERR, STDOUT, Output

START, HEARTBEAT, DONE = b"\n", b".", b"d"

_SCRIPT = Path(__file__).with_name("worker.sh").read_text()
_LONGEST_LINE = 1024 * 1024
_LONGEST_REPORT = 4096
_LAST_OUTPUT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0

_Blocks = Iterator[tuple[int, bytes]]


@dataclass(frozen=True)
class Program:
    """What every worker runs, and the limits in seconds."""

    command: Sequence[str]
    grace: float
    connect_timeout: float
    heartbeat_timeout: float


@dataclass(frozen=True)
class Report:
    """News of one worker.

    retrying  ssh failed before the start, and `detail` says how.
    ready     It is waiting for the order to start.
    exit      The command has ended, with the status in `detail`.
    stopped   The command has ended, and was made to: by an order, a missing heartbeat or a shutdown.
    left      The processes in `detail` survived SIGKILL.
    end       The connection is over, and the worker has carried out its orders.
    dropped   The connection is over, or was never made, and `detail` says why.
    """

    worker: JobWorker
    kind: str
    detail: str = ""


class Connection:
    """Runs on a thread of its own, which `Output` may block. Its last report is `end` or `dropped`."""

    def __init__(
        self,
        worker: JobWorker,
        line: Sequence[str],
        program: Program,
        output: Output,
        report: Callable[[Report], None],
        handshakes: threading.Semaphore,
    ) -> None:
        self._worker = worker
        self._line = line
        self._program = program
        self._output = output
        self._report = report
        self._handshakes = handshakes
        self._mark = secrets.token_hex(16)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._ready = False
        self._messages: list[str] = []  # what ssh said in its last try to connect

    def open(self) -> None:
        threading.Thread(target=self._run, name=self._worker.name, daemon=True).start()

    def send(self, order: bytes) -> None:
        """A failure is not raised: the connection's own thread reports it."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._process and self._process.stdin:
                self._process.stdin.write(order)

    def stop(self) -> None:
        """Have the worker stop its job, or give up connecting to it."""
        self._stopped.set()
        if not self._ready:
            self.close()
            return
        with self._lock:
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def close(self) -> None:
        """End ssh. The worker then stops its job by itself, unless it was told that the job is done."""
        self._stopped.set()
        with self._lock:
            if self._process:
                self._process.terminate()  # ssh passes this on to its ProxyCommand

    @property
    def last_words(self) -> str:
        return " ".join(filter(None, self._messages[-3:]))

    def _run(self) -> None:
        ended = False
        try:
            blocks = self._connect()
            ended = blocks is not None and self._follow(blocks)
        except OSError as error:
            self._messages = [f"Cannot run ssh ({error.strerror}). Check the limits on files and processes."]
        finally:
            self._release()
            self._tell("end" if ended else "dropped", self.last_words)

    def _connect(self) -> _Blocks | None:
        """Try until the worker is ready, and return what it writes from then on."""
        failures = 0
        while True:
            with self._handshakes:
                if blocks := self._handshake():
                    return blocks
            wrong_key = "Host key verification failed" in self.last_words
            if self._release() != ssh.FAILED or wrong_key:
                return None
            self._tell("retrying", self.last_words)
            self._stopped.wait(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE) * random.uniform(0.5, 1))
            failures += 1

    def _handshake(self) -> _Blocks | None:
        with self._lock:
            if self._stopped.is_set():
                return None
            pipe = subprocess.PIPE
            # In a session of its own, ssh outlives a Ctrl-C and can confirm that the job has stopped.
            self._process = process = subprocess.Popen(
                self._line, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(self._script())
        blocks, said = _read_blocks(process), b""
        for _, block in blocks:
            if f"{self._mark} ready".encode() in block:
                self._ready, self._messages = True, []
                self._tell("ready")
                return blocks
            said = said[-_LONGEST_REPORT:] + block
            self._messages = [each.strip() for each in said.decode(errors="replace").splitlines()]
        return None

    def _follow(self, blocks: _Blocks) -> bool:
        """Return whether the worker reported its end."""
        report = re.compile(rf"{self._mark} (\w+) ?([\d ]*)\n".encode())
        open_streams = {STDOUT, STDERR}
        for stream, block in blocks:
            start = 0
            for found in report.finditer(block):
                self._output.write(self._worker, stream, block[start : found.start()])
                start = found.end()
                if found[1] == b"end":
                    open_streams.discard(stream)
                    if not open_streams:
                        self._close_soon()
                else:
                    self._tell(found[1].decode(), found[2].decode())
            self._output.write(self._worker, stream, block[start:])
        return not open_streams

    def _close_soon(self) -> None:
        """A `tee` of the job's may have more to write, and a daemon may keep ssh open for ever."""
        timer = threading.Timer(_LAST_OUTPUT_SECONDS, self.close)
        timer.daemon = True
        timer.start()

    def _release(self) -> int | None:
        """Make sure that ssh has ended, and return its status."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        with process:
            process.terminate()
        return process.returncode

    def _script(self) -> bytes:
        program = self._program
        settings = {
            "mark": self._mark,
            "tag": 2**40 + secrets.randbits(40),
            "grace": math.ceil(program.grace),
            "silence": math.ceil(program.heartbeat_timeout),
        }
        assignments = " ".join(f"{name}={value}" for name, value in settings.items())
        variables = frameworks.shell(self._worker.variables)
        return os.fsencode(f"{variables}set -- {shlex.join(program.command)}\n{assignments}\n{_SCRIPT}")

    def _tell(self, kind: str, detail: str = "") -> None:
        self._report(Report(self._worker, kind, detail))


def _read_blocks(process: subprocess.Popen[bytes]) -> _Blocks:
    """Yield whole lines with their stream, until both close. A carriage return ends a progress bar's line."""
    assert process.stdout
    assert process.stderr
    rest = {STDOUT: b"", STDERR: b""}
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, STDOUT)
        selector.register(process.stderr, selectors.EVENT_READ, STDERR)
        while selector.get_map():
            for key, _ in selector.select():
                new = os.read(key.fd, 65536)
                data = rest[key.data] + new
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                if not new:
                    selector.unregister(key.fileobj)
                    end = len(data)
                elif len(data) - end > _LONGEST_LINE + _LONGEST_REPORT:  # so that no report is cut in two
                    end += _LONGEST_LINE
                rest[key.data] = data[end:]
                if end:
                    yield key.data, data[:end]
