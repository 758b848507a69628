"""Many connections, each with one request, read from one thread."""

import resource
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Crowd:
    def __init__(self, sockets: list[socket.socket], request: bytes) -> None:
        self._request = request
        self._sockets = {each.fileno(): each for each in sockets}
        self._poll = select.epoll()
        for descriptor in self._sockets:
            self._poll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def ask_again(self) -> None:
        for each in self._sockets.values():
            each.sendall(self._request)

    def assert_silent(self) -> None:
        assert not self._poll.poll(0), "a request was answered before the change"

    def hear(self, expected: bytes) -> float:
        """The moment at which the last reply arrived. Every reply must hold the expected bytes."""
        waiting = len(self._sockets)
        while waiting:
            events = self._poll.poll(60)
            assert events, f"{waiting} requests were never answered"
            waiting -= len(events)
        last = time.monotonic()
        for descriptor, each in self._sockets.items():
            assert expected in each.recv(65536)
            self._poll.modify(descriptor, select.EPOLLIN | select.EPOLLONESHOT)
        return last


@contextmanager
def crowd(port: int, size: int, path: str, header: str = "") -> Iterator[Crowd]:
    """Each sends its request as it connects, since a server may close a connection that stays silent."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    request = f"GET {path} HTTP/1.1\r\nHost: bench\r\n{header}\r\n".encode()
    sockets = []
    try:
        for _ in range(size):
            sockets.append(socket.create_connection(("127.0.0.1", port)))
            sockets[-1].sendall(request)
        yield Crowd(sockets, request)
    finally:
        for each in sockets:
            each.close()
