"""Accepts TLS connections. The event loop's own listener would hide each until its handshake had ended."""

import asyncio
import socket
import ssl

from .connection import Connection
from .crowd import Crowd
from .tls import Certificate


async def accept(listener: socket.socket, crowd: Crowd, certificate: Certificate) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    with listener:
        while True:
            try:
                stream, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the client has already left
                await asyncio.sleep(0.01)
            else:
                crowd.admit(_Handshake(stream, crowd, certificate.context))


class _Handshake:
    """Holds a place in the crowd, under its limits, until a Connection takes over."""

    def __init__(self, stream: socket.socket, crowd: Crowd, context: ssl.SSLContext) -> None:
        self.quiet_since = crowd.now
        self.deadline = crowd.now + crowd.policy.patience.sending
        self._stream, self._crowd = stream, crowd
        self._ending = False
        loop = asyncio.get_running_loop()
        self._task = loop.create_task(
            loop.connect_accepted_socket(lambda: Connection(crowd), stream, ssl=context)
        )
        self._task.add_done_callback(self._done)

    def end(self) -> None:
        self._ending = True

    def abort(self) -> None:
        self._task.cancel()

    def _done(self, task: asyncio.Task[tuple[asyncio.Transport, Connection]]) -> None:
        self._crowd.leave(self)
        if task.cancelled() or task.exception():
            self._stream.close()
        elif self._ending:
            task.result()[1].end()
