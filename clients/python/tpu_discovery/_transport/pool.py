"""The idle connections to one replica."""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections import deque
from typing import Any

MOST_IDLE = 8
# The service allows 75. A firewall may forget a connection sooner and tell nobody, which costs a timeout.
LONGEST_IDLE = 30.0

_Idle = tuple[socket.socket, int, float]  # with the process that left it, and when


class Pool:
    """Rests on a deque's atomic operations and has no lock, so `fork` finds none held."""

    def __init__(self) -> None:
        self._idle: deque[_Idle] = deque()
        # Unlike __del__, this runs before the sockets' own finalizers when a cycle is collected.
        weakref.finalize(self, _trim, self._idle, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()

    def take(self) -> socket.socket | None:
        """The most recently used connection, which is then the caller's alone."""
        while True:
            try:
                stream, process, since = self._idle.pop()
            except IndexError:
                return None
            if process == os.getpid() and time.monotonic() - since < LONGEST_IDLE:
                return stream
            stream.close()  # in a forked child this sends nothing, and leaves the parent's copy open

    def give(self, stream: socket.socket) -> None:
        self._idle.append((stream, os.getpid(), time.monotonic()))
        _trim(self._idle, MOST_IDLE)

    def close(self) -> None:
        _trim(self._idle, 0)


def _trim(idle: deque[_Idle], size: int) -> None:
    while len(idle) > size:
        try:
            idle.popleft()[0].close()
        except IndexError:  # another thread was quicker
            return
