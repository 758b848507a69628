"""Accepts connections for the front, keeps time for them, and drains."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from . import handshakes
from .connection import Connection
from .crowd import Crowd
from .front import Front
from .policy import Policy

_DRAIN_SECONDS = 5


async def serve(
    listeners: Sequence[socket.socket],
    front: Front,
    policy: Policy,
    stop: asyncio.Event,
    on_tick: Callable[[], None],
) -> None:
    """Serve until `stop` is set, then answer the requests that have begun."""
    loop = asyncio.get_running_loop()
    crowd = Crowd(front, policy, loop.time())
    stops = [await _accept(listener, crowd) for listener in listeners]
    ticker = loop.create_task(_tick(crowd, on_tick))
    ticker.add_done_callback(lambda _: stop.set())
    await stop.wait()
    for stop_accepting in stops:
        stop_accepting()
    await _drain(crowd)
    if not ticker.cancel():
        ticker.result()


async def _accept(listener: socket.socket, crowd: Crowd) -> Callable[[], object]:
    """Start accepting, and return how to stop."""
    loop = asyncio.get_running_loop()
    if certificate := crowd.policy.certificate:
        return loop.create_task(handshakes.accept(listener, crowd, certificate)).cancel
    return (
        await loop.create_server(lambda: Connection(crowd), sock=listener, backlog=socket.SOMAXCONN)
    ).close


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
