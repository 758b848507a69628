"""Another user, and the probes, asking from a process of their own while a server is under load."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

from tests.running import fetch

from .rounds import Figures

_PAUSE = 0.05
_LONGEST = 600  # seconds, in case nobody stops it


@contextmanager
def bystander(url: str, paths: Sequence[str]) -> Iterator[Figures]:
    """Afterwards it holds each path's longest wait, in seconds. `{}` in a path is a new number each time."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_ask, args=(url, paths, theirs))
    process.start()
    theirs.close()
    longest: Figures = {}
    try:
        ours.recv()
        yield longest
        ours.send("stop")
        longest |= ours.recv()
    finally:
        process.kill()
        process.join()


def _ask(url: str, paths: Sequence[str], parent: Connection) -> None:
    longest, deadline = dict.fromkeys(paths, 0.0), time.monotonic() + _LONGEST
    parent.send("started")
    for number in itertools.count(os.getpid() * 1000):
        for path in paths:
            began = time.monotonic()
            assert fetch(url, path.format(number)).status == 200
            longest[path] = max(longest[path], time.monotonic() - began)
        if parent.poll(_PAUSE) or time.monotonic() > deadline:
            break
    parent.send(longest)
