"""Accepts connections, enforces their timeouts, and drains them at shutdown."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence

from .connection import Connection, Connections

_DRAIN_SECONDS = 5


async def serve(
    listeners: Sequence[socket.socket],
    connections: Connections,
    stop: asyncio.Event,
    on_tick: Callable[[], None],
) -> None:
    """Serve until `stop` is set, then answer the requests that have begun."""
    loop = asyncio.get_running_loop()
    connections.now = loop.time()
    stops = [await _accept(listener, connections) for listener in listeners]
    ticker = loop.create_task(_tick(connections, on_tick))
    ticker.add_done_callback(lambda _: stop.set())
    await stop.wait()
    for stop_accepting in stops:
        stop_accepting()
    await _drain(connections)
    if not ticker.cancel():
        ticker.result()


async def _accept(listener: socket.socket, connections: Connections) -> Callable[[], object]:
    """Start accepting, and return a function that stops it."""
    loop = asyncio.get_running_loop()
    if connections.policy.certificate:
        return loop.create_task(_accept_tls(listener, connections)).cancel
    return (
        await loop.create_server(lambda: Connection(connections), sock=listener, backlog=socket.SOMAXCONN)
    ).close


def adopt(stream: socket.socket, connections: Connections) -> None:
    """Serve a socket that is already connected."""
    certificate = connections.policy.certificate
    connections.add(_Handshake(stream, connections, certificate.context if certificate else None))


async def _drain(connections: Connections) -> None:
    await asyncio.sleep(0.01)  # lets connections that were just accepted register
    for connection in list(connections.open):
        connection.end()
    connections.front.release()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _DRAIN_SECONDS
    while connections.open and loop.time() < deadline:
        await asyncio.sleep(0.01)
    for connection in list(connections.open):
        connection.abort()
    connections.front.close()


async def _tick(connections: Connections, on_tick: Callable[[], None]) -> None:
    while True:
        on_tick()
        connections.policy.access.tick()
        if connections.policy.certificate:
            connections.policy.certificate.tick()
        connections.front.tick()
        connections.sweep(asyncio.get_running_loop().time())
        await asyncio.sleep(1)


async def _accept_tls(listener: socket.socket, connections: Connections) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    with listener:
        while True:
            try:
                stream, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, or the client has already left
                await asyncio.sleep(0.01)
            else:
                adopt(stream, connections)


class _Handshake:
    """Counts a TLS handshake towards the limits on connections. The loop's own listener would hide it."""

    def __init__(
        self, stream: socket.socket, connections: Connections, context: ssl.SSLContext | None
    ) -> None:
        self.quiet_since = connections.now
        self.deadline = connections.now + connections.policy.timeouts.sending
        self._stream, self._connections = stream, connections
        self._ending = False
        loop = asyncio.get_running_loop()
        self._task = loop.create_task(
            loop.connect_accepted_socket(lambda: Connection(connections), stream, ssl=context)
        )
        self._task.add_done_callback(self._done)

    def end(self) -> None:
        self._ending = True

    def abort(self) -> None:
        self._task.cancel()

    def _done(self, task: asyncio.Task[tuple[asyncio.Transport, Connection]]) -> None:
        self._connections.remove(self)
        if task.cancelled() or task.exception():
            self._stream.close()
        elif self._ending:
            task.result()[1].end()
