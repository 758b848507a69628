"""Runs the command of `exec --stop-on-loss`, as a child that is stopped if its TPU is lost.

A supervised job needs Linux. It stays in this process's group, so that it keeps the terminal's input, Ctrl-C
and Ctrl-Z.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from .._errors import DiscoveryError, Gone
from .._rules import signals, terminal
from .._rules.programs import exec_command
from .._watch.loss import LossWatcher

if sys.platform == "linux":  # `exec` imports this module everywhere, and other systems lack some of these
    import resource

    _ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
    _FORWARDED = {
        *_ENDING,
        *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGPWR),
        *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
    }
    _AWAITED = {*_FORWARDED, signal.SIGCHLD}

_Processes = Callable[[], Collection[int]]

# From linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# After a job fails: how long the service gets to learn of a loss, and how long the last request may take.
_LINGER = 8.0  # more than the default time between its listings
_LAST_REQUEST = 2.0
_POLL_INTERVAL = 0.05
_KILL_TIMEOUT = 5.0  # a process that is stuck in a driver survives even SIGKILL


class Supervisor:
    """Runs a job, forwards signals to it, and stops it if the watcher reports a loss.

    `own_children` returns the processes that the watcher has running, which are no part of the job.
    """

    def __init__(self, watcher: LossWatcher, grace: float, own_children: _Processes) -> None:
        self._own_children = own_children
        self._watcher = watcher
        self._grace = grace
        self._loss: DiscoveryError | None = None
        self._status: int | None = None  # negative for death by a signal
        self._signalled = False
        self._terminating = False  # whether Kubernetes is ending this pod, and so times the grace period

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Return the job's exit code, or die of the signal that killed it. Raise Gone on a loss."""
        earlier = _earlier_children()

        def spared() -> list[int]:
            return [*earlier, *self._own_children()]

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        job = _start(command, environ, mask)
        self._in_background(self._await_loss)
        # An earlier request's thread does not block signals. One that it gets is sent on to this thread.
        with signals.handled(_FORWARDED, partial(signal.pthread_kill, threading.get_ident())):
            self._wait_for_job(job)
            if self._status and not self._loss:
                self._check_for_loss(0 if self._signalled else _LINGER)
            if self._loss and self._status != 0:
                self._stop(job, self._loss, spared)
            if self._signalled:  # a wrapper script that was told to end may have left its workers running
                _end_descendants(self._grace, spared, time.sleep, self._may_kill)
        return _exit_like_job(self._status or 0)

    def _await_loss(self) -> DiscoveryError | None:
        loss = self._watcher.wait()
        if loss and self._watcher.own_pod_is_terminating():
            self._terminating = True
        if loss and self._terminating:
            terminal.tell("This pod is being terminated. The job keeps the pod's grace period.")
        return loss

    def _may_kill(self) -> bool:
        return not (self._terminating or self._watcher.own_pod_is_terminating())

    def _wait_for_job(self, job: int) -> None:
        while self._status is None and (self._loss is None or self._terminating):
            self._forward_signal(job, 1)
            self._status = _reap().get(job)

    def _forward_signal(self, job: int, seconds: float) -> None:
        received = signal.sigtimedwait(_AWAITED, seconds)
        if received and received.si_signo == signal.SIGTERM and self._in_pod():
            self._terminating = True
        if received and received.si_signo in _FORWARDED and self._status is None:
            self._signalled |= received.si_signo in _ENDING
            if not _job_got_it_too(job, received):
                _send(job, received.si_signo)

    def _in_pod(self) -> bool:
        return self._watcher.in_pod or "KUBERNETES_SERVICE_HOST" in os.environ

    def _check_for_loss(self, linger: float) -> None:
        """Ask whether a loss made the job fail. A job often dies before the preemption is listed."""
        asking = self._in_background(lambda: self._watcher.check(linger))
        deadline = time.monotonic() + linger + _LAST_REQUEST
        while asking.is_alive() and self._loss is None and time.monotonic() < deadline:
            if signal.sigtimedwait(_ENDING, 0.02):
                return

    def _in_background(self, find: Callable[[], DiscoveryError | None]) -> threading.Thread:
        def report() -> None:
            self._loss = find() or self._loss
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)

        thread = threading.Thread(target=report, name="tpu-discovery-watch", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            terminal.warn(f"The TPU cannot be watched ({error}).")
        return thread

    def _stop(self, job: int, loss: DiscoveryError, spared: _Processes) -> None:
        if self._status is None:
            terminal.tell(f"The TPU is lost. Stopping the job, by force after {self._grace:g} s.")
        _end_descendants(self._grace, spared, partial(self._forward_signal, job), self._may_kill)
        _reap()
        raise Gone(f"The job has lost its TPU. {loss}")


def _earlier_children() -> list[int]:
    """Return the processes that are not the job's, such as a `tee` of the shell that exec'd this one."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return _descendants()


def _start(command: Sequence[str], environ: Mapping[str, str], mask: Iterable[int]) -> int:
    prctl, parent = _prctl(), os.getpid()
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the job's orphans become our children, so they can be stopped
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the job's status is lost
    try:
        job = os.fork()
    except OSError as error:
        raise DiscoveryError(f"Cannot start a process ({error.strerror}). Check the limits.") from error
    if job:
        return job
    status = 1
    try:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the only way to forward SIGKILL
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if os.getppid() == parent:
            status = exec_command(command, environ)
    finally:
        os._exit(status)


def _prctl() -> Callable[[int, int], object]:
    try:
        import ctypes

        call = ctypes.CDLL(None).prctl
    except (ImportError, OSError, AttributeError):  # a Python built without ctypes
        return lambda option, value: None
    return lambda option, value: call(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _job_got_it_too(job: int, received: signal.struct_siginfo) -> bool:
    """Return whether the terminal sent this signal to a process group that includes the job."""
    typed = received.si_signo in (signal.SIGINT, signal.SIGQUIT) and received.si_code > 0  # from the kernel
    return typed and os.getpgid(job) == os.getpgrp()


def _reap() -> dict[int, int]:
    """Return the exit code of each child that has ended, by process id."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _exit_like_job(status: int) -> int:
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would overwrite the job's
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    os.kill(os.getpid(), -status)
    return 128 - status  # a container's first process cannot signal itself


def _descendants(spared: _Processes = tuple) -> list[int]:
    """Return the live processes under this one, parents first, without `spared` and those under them."""
    children: dict[int, list[int]] = {}
    for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            # A process whose first thread has ended shows as a zombie while its others run.
            if pid not in spared() and (fields[0] != b"Z" or int(fields[17]) > 1):
                children.setdefault(int(fields[1]), []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def _end_descendants(
    grace: float, spared: _Processes, pause: Callable[[float], object], may_kill: Callable[[], bool]
) -> None:
    """Send every descendant SIGTERM, and SIGKILL after `grace`. If `may_kill` then says no, wait for them.

    Signalling a process group would not do: torchrun starts each of its workers in a session of its own.
    """
    for pid in _descendants(spared):
        _send(pid, signal.SIGTERM)
        _send(pid, signal.SIGCONT)  # a stopped process would not act on it
    deadline = time.monotonic() + grace
    while _descendants(spared) and time.monotonic() < deadline:
        pause(_POLL_INTERVAL)
    kills = bool(_descendants(spared)) and may_kill()
    deadline = time.monotonic() + _KILL_TIMEOUT if kills else math.inf
    while (left := _descendants(spared)) and time.monotonic() < deadline:
        for pid in left if kills else ():
            _send(pid, signal.SIGKILL)
        pause(_POLL_INTERVAL)
    if left:
        terminal.warn(f"These processes could not be ended: {', '.join(map(str, left))}.")


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
