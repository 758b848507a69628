"""Replaces this process with another program, as `exec` and `ssh` do."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Mapping, Sequence

from . import terminal

# Exit codes, as a shell reports them.
_CANNOT_RUN = 126
_NOT_FOUND = 127

_MAX_VARIABLE_BYTES = 128 * 1024  # on Linux, with its name


def exec_command(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Replace this process with the command. Return only on failure, with the exit code."""
    # Python ignores these two, and a program would inherit that.
    ignored = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], list(command), {name: value for name, value in environ.items() if name})
    except OSError as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        terminal.tell(f"error: Cannot run {command[0]!r} ({error.strerror}). {_fix_for(error, environ)}")
        return _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN


def _fix_for(error: OSError, environ: Mapping[str, str]) -> str:
    if error.errno == errno.ENOENT:
        return "Check its name and PATH."
    if error.errno != errno.E2BIG:
        return "Check that it is executable, and that a script starts with #!."
    for name, value in environ.items():
        if len(name) + len(value) + 2 > _MAX_VARIABLE_BYTES:
            return f"{name} is over the limit of 128 KiB. Get it in the program, from Client.env()."
    return "Shorten its arguments or environment."
