"""Accepts connections for the front, closes those past their deadline, and drains."""

import asyncio
import socket
from collections.abc import Callable

from .connection import Connection, Connections
from .front import Front
from .policy import Policy

_DRAIN_SECONDS = 5


async def serve(
    listener: socket.socket, front: Front, policy: Policy, stop: asyncio.Event, on_tick: Callable[[], None]
) -> None:
    """Serve until `stop` is set, then finish the replies that are being made."""
    loop = asyncio.get_running_loop()
    tls = policy.certificate.context if policy.certificate else None
    connections = Connections(front, policy.patience, loop.time(), policy.max_connections, tls is not None)
    server = await loop.create_server(
        lambda: Connection(connections),
        sock=listener,
        backlog=socket.SOMAXCONN,
        ssl=tls,
        ssl_handshake_timeout=policy.patience.sending if tls else None,
    )
    ticker = loop.create_task(_tick(connections, policy, on_tick))
    ticker.add_done_callback(lambda _: stop.set())
    await stop.wait()
    server.close()
    front.release()
    for connection in list(connections.open):
        connection.end()
    deadline = loop.time() + _DRAIN_SECONDS
    while connections.open and loop.time() < deadline:
        await asyncio.sleep(0.01)
    for connection in list(connections.open):
        connection.abort()
    front.close()
    if not ticker.cancel():
        ticker.result()


async def _tick(connections: Connections, policy: Policy, on_tick: Callable[[], None]) -> None:
    """One sweep a second costs less than a timer for each request."""
    while True:
        on_tick()
        policy.gate.tick()
        if policy.certificate:
            policy.certificate.tick()
        connections.front.tick()
        now = connections.now = asyncio.get_running_loop().time()
        for connection in [each for each in connections.open if each.deadline < now]:
            connection.abort()
        await asyncio.sleep(1)
