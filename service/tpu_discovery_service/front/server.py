"""Accepts connections for the front, keeps time for them, and drains."""

import asyncio
import socket
from collections.abc import Callable

from . import handshakes
from .connection import Connection
from .crowd import Crowd
from .front import Front
from .policy import Policy

_DRAIN_SECONDS = 5


async def serve(
    listener: socket.socket, front: Front, policy: Policy, stop: asyncio.Event, on_tick: Callable[[], None]
) -> None:
    """Serve until `stop` is set, then answer the requests that have begun."""
    loop = asyncio.get_running_loop()
    crowd = Crowd(front, policy, loop.time())
    stop_accepting: Callable[[], object]
    if policy.certificate:
        stop_accepting = loop.create_task(handshakes.accept(listener, crowd, policy.certificate)).cancel
    else:
        server = await loop.create_server(lambda: Connection(crowd), sock=listener, backlog=socket.SOMAXCONN)
        stop_accepting = server.close
    ticker = loop.create_task(_tick(crowd, on_tick))
    ticker.add_done_callback(lambda _: stop.set())
    await stop.wait()
    stop_accepting()
    await _drain(crowd)
    if not ticker.cancel():
        ticker.result()


async def _drain(crowd: Crowd) -> None:
    await asyncio.sleep(0.01)  # for those just accepted to join the crowd
    for member in list(crowd.open):
        member.end()
    crowd.front.release()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _DRAIN_SECONDS
    while crowd.open and loop.time() < deadline:
        await asyncio.sleep(0.01)
    for member in list(crowd.open):
        member.abort()
    crowd.front.close()


async def _tick(crowd: Crowd, on_tick: Callable[[], None]) -> None:
    while True:
        on_tick()
        crowd.policy.gate.tick()
        if crowd.policy.certificate:
            crowd.policy.certificate.tick()
        crowd.front.tick()
        crowd.sweep(asyncio.get_running_loop().time())
        await asyncio.sleep(1)
