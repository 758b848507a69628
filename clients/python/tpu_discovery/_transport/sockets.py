"""TCP connections by a deadline on the monotonic clock, DNS included. Failures are OSErrors."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

_Address = tuple[Any, ...]


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left


def readable(descriptors: Iterable[int], seconds: float) -> list[int]:
    """Unlike select, poll takes any descriptor; unlike epoll, it needs no descriptor of its own."""
    if not hasattr(select, "poll"):
        return select.select(list(descriptors), [], [], seconds)[0]
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(seconds * 1000)]


def connect(host: str, port: int, deadline: float) -> socket.socket:
    """Try each of the host's addresses, giving each an equal share of the time that is left."""
    *others, last = _addresses(host.encode(), port, deadline)
    for tried, address in enumerate(others):
        try:
            return _open(address, time_left(deadline) / (len(others) + 1 - tried))
        except OSError:
            continue
    return _open(last, time_left(deadline))


def _open(address: _Address, seconds: float) -> socket.socket:
    family, kind, protocol, _, peer = address
    stream = socket.socket(family, kind, protocol)
    try:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.settimeout(seconds)
        stream.connect(peer)
    except BaseException:
        stream.close()
        raise
    return stream


def _addresses(host: bytes, port: int, deadline: float) -> Sequence[_Address]:
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return _look_up(host, port, deadline)


def _look_up(host: bytes, port: int, deadline: float) -> Sequence[_Address]:
    """The system's resolver has no timeout, so it runs on a thread that can be left behind."""
    import threading

    outcome: list[Sequence[_Address] | OSError] = []

    def ask() -> None:
        try:
            outcome.append(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except OSError as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, name="tpu-discovery-dns", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # out of threads, or the interpreter is shutting down
        raise OSError(f"no thread for DNS: {error}") from error
    thread.join(time_left(deadline))
    if not outcome:
        raise TimeoutError("DNS timed out")
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]
