"""A job's program. It prints numbered lines, and writes what it does to a record of its own.

Usage: python3 program.py RECORD JOB LINES
It exits after that many lines, or with the status in its host's file named JOB. On SIGTERM it prints a few
more lines and exits with 0, as a program does that saves its work.
"""

import os
import signal
import sys
import time

path, job, last = sys.argv[1], sys.argv[2], float(sys.argv[3])
record, pid, number = os.open(path, os.O_WRONLY | os.O_APPEND), os.getpid(), 0


def note(*words):
    os.write(record, " ".join(map(str, words)).encode() + b"\n")


def on_term(*_):
    global last  # noqa: PLW0603
    note("term", pid)
    last = min(last, number + 4)


def leave_a_daemon():
    """Return the id of an orphan in a session of its own, which only SIGKILL ends."""
    source, sink = os.pipe()
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if daemon := os.fork():
            os.write(sink, b"%d" % daemon)
        else:
            os.closerange(0, 100)
            time.sleep(900)
        os._exit(0)
    return int(os.read(source, 20))


def ordered_status():
    try:
        with open(job) as file:
            return file.read()
    except FileNotFoundError:
        return ""


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.signal(signal.SIGTERM, on_term)
lines, daemon = last, leave_a_daemon()
note("start", pid, job, os.environ["TPU_WORKER_ID"], os.environ["ADDRESS"], daemon)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
while number < last and not ordered_status():
    number += 1
    note("line", pid)
    os.write(1, b"%d " % pid)  # in two parts, so that faults land inside a line
    time.sleep(0.05)
    os.write(1, b"%d.\n" % number)
if last == lines and ordered_status() in ("", "0"):  # otherwise the daemon is the launcher's to end
    os.kill(daemon, signal.SIGKILL)
note("end", pid)
os._exit(int(ordered_status() or 0))
