"""What follows a loss: the user's `--on-loss` command, and the limit and back-off of restarts."""

import contextlib
import os
import subprocess
import sys
import time

from tpu_discovery import Gone
from tpu_discovery._rules import signals, terminal
from tpu_discovery._rules.backoff import backoff

from ..provision.lost import note_lost
from .cause import LossCause, LossCheck

_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 300.0
_STEADY = 600.0  # a job that ran this long is restarted at once
_TRY_AGAIN = (5, 6)  # how `create` exits when no zone delivers, and when Google's API is down
_NAME_TAKEN = 2


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._in_a_row = 0  # restarts since the job last ran steadily

    def begin(self, news: str, ran_for: float, on_loss: str | None, check: LossCheck) -> None:
        """Return once there is a new TPU to wait for. Raise Gone if there will be none."""
        if ran_for >= _STEADY:
            self._in_a_row = 0
        if not on_loss:
            self._take_one(news)
            return
        check.unless_deleted(news)
        while True:
            self._take_one(news)
            if check.unless_deleted(news) is LossCause.REPLACED:  # again, since the pause can be minutes
                return
            with note_lost(check.listed) as note:
                status, removed = run_on_loss(on_loss, note.variables), note.forgotten
            if not status:
                check.after_success()
                return
            news = describe_failure(status)
            if check.after_failure(removed=removed, refused=status == _NAME_TAKEN) is LossCause.REPLACED:
                terminal.warn(f"{news} But the name has a TPU again, so the job goes on there.")
                return
            if status not in _TRY_AGAIN:
                raise Gone(f"{news} The job stays stopped.")

    def _take_one(self, news: str) -> None:
        if self._used == self._limit:
            raise Gone(f"{news} No restart is left, of {self._limit}. Raise --max-restarts to allow more.")
        self._used += 1
        pause = backoff(self._in_a_row - 1, _FIRST_PAUSE, _LONGEST_PAUSE) if self._in_a_row else 0
        self._in_a_row += 1
        when = f", in {pause:g} s" if pause else ""
        terminal.tell(f"{news} Restart {self._used} of {self._limit}{when}.")
        time.sleep(pause)


def run_on_loss(command: str, variables: dict[str, str]) -> int:
    """Run the user's shell command to its end, and return its status.

    It may be creating a TPU. So a signal is passed on, and raises Interrupted only once the command has had
    the time to say what exists.
    """
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        with contextlib.suppress(NameError, ProcessLookupError):
            os.killpg(process.pid, number)

    # With a trap, the shell waits for its current command before it exits.
    script = f"trap exit HUP INT TERM\n{command}"
    with signals.handled(signals.ending(), forward):
        process = subprocess.Popen(
            script,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            env=os.environ | variables,
        )
        while process.poll() is None:
            time.sleep(0.05)  # Python runs a signal's handler only when this thread wakes
    if received:
        raise signals.Interrupted(received[0])
    return process.returncode


def describe_failure(status: int) -> str:
    return f"The --on-loss command failed, with status {status}."
