"""Where a token that can be renewed comes from: a function, a file or a command.

A failure quotes nothing: not what the source printed or raised, and not the variable, since someone may have
put the token itself there. A token that the client has never seen could not be recognized and hidden.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import time
from collections.abc import Callable, Collection
from typing import Protocol

from .tokens import COMMAND, FILE

LONGEST_RUN = 30.0  # seconds
_MAX_BYTES = 64 * 1024
_TOKEN_LINE = re.compile(r"[A-Za-z0-9._~+/:!$%&*@^?|-][!#-&(-+\--~]*")  # as in the service's --token-file

# The first half kills the process group unless it is told that the command has ended. The end of its input
# tells it that this process has exited, so no command is left behind. The second half prints the command's
# status, which `waitpid` cannot give if this process ignores SIGCHLD, or reaps all its children as
# `exec --stop-on-loss` does.
_SCRIPT = """
{ read -r word; [ "$word" = ended ] || kill -s KILL 0; } |
{ /bin/sh -c "$1" </dev/null; printf '\\ntpu-discovery status %d\\n' "$?"; }
"""
_STATUS = re.compile(rb"\ntpu-discovery status ([0-9]+)\n")
_SHELL_ERRORS = {126: ", as for a program that cannot be run", 127: ", as for a program that is not on PATH"}


class NoToken(Exception):
    """A source gave no token. The message is the cause and the fix, and follows the source's name."""


class TokenSource(Protocol):
    name: str
    is_cheap: bool
    """Whether it may be read every second, and a call may as well wait for that."""

    def read(self) -> str:
        """Return a token, or raise NoToken. It may block."""


class Function:
    name = "the token function"
    is_cheap = False

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def read(self) -> str:
        try:
            token = self._function()
        except BaseException as error:  # this is not the caller's thread, so nothing else would catch it
            raise NoToken(f"raised {type(error).__name__}. Call it yourself to see why.") from None
        if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
            raise NoToken("returned something else. Return a str: one word of visible ASCII characters.")
        return token.strip()


class File:
    """Gives the first token in the file."""

    name = FILE
    is_cheap = True

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))

    def read(self) -> str:
        try:
            with open(self.path, "rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise NoToken(f"cannot be read ({error.strerror}). Check the path and its permissions.") from None
        if len(data) > _MAX_BYTES:
            raise NoToken("names a file of over 64 KiB. Check the path.")
        if not (tokens := _tokens_in(data)):
            raise NoToken("names a file with no token. Put it on a line of its own, with no space or quote.")
        return tokens[0]


class Command:
    """A shell command. It runs in a session of its own, so it cannot prompt on the terminal."""

    name = COMMAND
    is_cheap = False

    def __init__(self, command: str) -> None:
        self._command = command
        self.running: Collection[int] = ()  # the id of the process above all of the command's

    def __reduce__(self) -> tuple[type[Command], tuple[str]]:
        return Command, (self._command,)

    def read(self) -> str:
        try:
            status, output = self._run()
        except OSError as error:
            raise NoToken(f"cannot be started ({error.strerror}). Check /bin/sh and the limits.") from None
        if status:
            cause = f"exited with status {status}{_SHELL_ERRORS.get(status, '')}"
            raise NoToken(f"{cause}. Run it in a shell to see why.")
        if len(tokens := _tokens_in(output)) != 1:
            cause = "printed several lines that could be the token" if tokens else "printed no token"
            raise NoToken(f"{cause}. Make it print the token alone, with no space or quote.")
        return tokens[0]

    def _run(self) -> tuple[int, bytes]:
        import subprocess  # few programs need it

        with contextlib.ExitStack() as stack:
            reader, writer = os.pipe()
            stack.callback(os.close, reader)  # while it is open, writing cannot raise SIGPIPE
            stack.callback(os.close, writer)
            process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "sh", self._command],
                stdin=reader,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self.running, word = (process.pid,), b"stop\n"
            stack.callback(setattr, self, "running", ())
            stack.enter_context(process)
            try:
                assert process.stdout
                result, word = _read_until_status(process.stdout.fileno()), b"ended\n"
                return result
            finally:
                os.write(writer, word)  # closing would not do, since a forked child may hold a copy


def _read_until_status(pipe: int) -> tuple[int, bytes]:
    """Return the status and the output. The pipe may never end: an agent that was started can hold it."""
    deadline, output = time.monotonic() + LONGEST_RUN, b""
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    while not (status := _STATUS.search(output)):
        if len(output) > _MAX_BYTES:
            raise NoToken("printed over 64 KiB. Make it print the token alone.")
        if not readable.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise NoToken(f"was stopped after {LONGEST_RUN:g} s. Run it in a shell to see what it waits for.")
        if not (data := os.read(pipe, _MAX_BYTES)):
            raise NoToken("was killed. Run it in a shell to see why.")
        output += data
    return int(status[1]), output[: status.start()]


def _tokens_in(data: bytes) -> list[str]:
    """Return the lines that could be a token, which leaves out blank ones, comments and sentences."""
    text = re.sub(r"[\ufeff\x1a]|\s#[^\r\n]*", "", data.decode(json.detect_encoding(data), "replace"))
    return [line for line in map(str.strip, text.splitlines()) if _TOKEN_LINE.fullmatch(line)]
