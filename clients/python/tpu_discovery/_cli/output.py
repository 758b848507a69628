"""What the commands say on standard error: warnings, progress and advice."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import stat
import sys
import threading

from .._errors import DiscoveryError
from .._http.failover import UNREACHABLE
from .._http.responses import TargetsFile
from .._resolve.resolver import Listener
from .._results import Description, NodePoolList, Resolution, TpuList
from .._rules.terminal import Progress, warn


class TerminalListener(Listener):
    """Writes a call's warnings to standard error."""

    def warn(self, message: str) -> None:
        warn(message)


class WaitListener(TerminalListener):
    """Shows what a wait is waiting for, such as `not_ready (CREATING)`."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def waiting(self, error: DiscoveryError) -> None:
        upstream = error.problem.get("health" if error.code == "unhealthy" else "state")
        self._progress.step(f"{error.code} ({upstream})" if upstream else error.code, explain(error))


def explain(error: DiscoveryError | None, *, offer_direct: bool = True) -> str:
    """Return the error's message. If no service can be reached, add that the command needs none."""
    offer = offer_direct and error and error.cause == UNREACHABLE
    return f"{error} With --direct, no service is needed." if offer else str(error)


def warn_if_stale(answer: Resolution | Description | TpuList | NodePoolList | TargetsFile) -> None:
    if answer.stale:
        warn(f"This answer is stale: the service cannot refresh a listing that is {answer.age} s old.")


def warn_if_incomplete(listed: TpuList | NodePoolList, noun: str) -> None:
    for scope in listed.unchecked:
        warn(f"{noun} may be missing: {scope.get('scope')} was not checked. {scope.get('detail')}")


def exit_when_pipe_closes() -> None:
    """Make `watch | grep -m1 gone` exit with its reader, and not at the next change, perhaps days later."""

    def wait() -> None:
        poll.poll()
        os._exit(128 + signal.SIGPIPE)

    with contextlib.suppress(OSError, ValueError, AttributeError):  # no descriptor, or no `poll`
        if stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
            poll = select.poll()
            poll.register(sys.stdout, 0)  # an error or a hang-up is reported whatever the mask
            threading.Thread(target=wait, daemon=True).start()
