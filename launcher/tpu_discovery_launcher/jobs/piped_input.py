"""Standard input that is a pipe or a file. A plain command gets a copy on each worker; a job refuses it."""

import contextlib
import fcntl
import os
import select
import stat
import sys
import termios
import threading
from collections.abc import Sequence

from .follower import Follower

NOT_FOR_JOBS = (
    "A job, or a command with --retries, gets no input, since it may outlive `run` or run again. "
    "Copy the input first with "
    "`tpu-discovery run NAME -- sh -c 'cat >FILE'`, or add </dev/null."
)


def is_piped() -> bool:
    with contextlib.suppress(OSError):
        kind = stat.S_IFMT(os.fstat(0).st_mode) if sys.__stdin__ else None  # if not, 0 is a file of ours
        return kind in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)
    return False


def is_waiting() -> bool:
    """Return whether there is input to read. An idle pipe, as a scheduler may leave, has none."""
    with contextlib.suppress(OSError):
        return is_piped() and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def may_come() -> bool:
    """Return whether the input is open, with nothing to read yet."""
    return is_piped() and not select.select([0], [], [], 0)[0]


def pass_on(followers: Sequence[Follower]) -> None:
    """Start copying, at the pace of the slowest worker."""

    def copy() -> None:
        reading, data = list(followers), b"."
        while reading and data:
            select.select([0], [], [])
            data = os.read(0, 1 << 20)
            reading = [each for each in reading if each.feed(data)]

    threading.Thread(target=copy, name="input", daemon=True).start()
