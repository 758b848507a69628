"""Requests that are held until something comes true. They hold no thread."""

import asyncio
import time
from collections.abc import Callable

Test = Callable[[], bool]

_AT_A_TIME = 100  # requests woken before other connections get a turn
_TURN = 0.002  # seconds of checking, likewise
# After a sweep, the next waits so that checking takes at most a twentieth of the time, up to a limit.
_REST_FACTOR = 20
_LONGEST_REST = 0.25


class Waiters:
    """Those whose tests are equal, as one object's bound methods are, share one check.

    For the event loop's thread alone.
    """

    def __init__(self) -> None:
        self.released = False
        self._groups: dict[Test, dict[asyncio.Future[bool], None]] = {}  # in order of arrival
        self._sweep: asyncio.Task[None] | None = None
        self._sweep_wanted = False

    async def until(self, test: Test, deadline: float) -> bool:
        """True once the test passes. False at the deadline, which is in the loop's time, or on release."""
        loop = asyncio.get_running_loop()
        if self.released or loop.time() >= deadline:
            return False
        if test():
            return True
        member: asyncio.Future[bool] = loop.create_future()
        group = self._groups.setdefault(test, {})
        group[member] = None
        timer = loop.call_at(deadline, _wake, member, False)
        try:
            return await member
        finally:
            timer.cancel()
            del group[member]
            if not group:
                del self._groups[test]

    def check_all(self) -> None:
        self._sweep_wanted = True
        if self._groups and (self._sweep is None or self._sweep.done()):
            self._sweep = asyncio.get_running_loop().create_task(self._check_in_turns())

    def release(self) -> None:
        self.released = True
        for group in self._groups.values():
            for member in group:
                _wake(member, False)

    async def _check_in_turns(self) -> None:
        while self._sweep_wanted:
            self._sweep_wanted = False
            began = turn = time.monotonic()
            woken = 0
            for test, group in list(self._groups.items()):
                for member in list(group) if group and test() else ():
                    _wake(member, True)
                    if (woken := woken + 1) % _AT_A_TIME == 0:
                        await asyncio.sleep(0)
                if time.monotonic() > turn + _TURN:
                    await asyncio.sleep(0)
                    turn = time.monotonic()
            if not woken:
                await asyncio.sleep(min(_REST_FACTOR * (time.monotonic() - began), _LONGEST_REST))


def _wake(member: asyncio.Future[bool], passed: bool) -> None:
    if not member.done():
        member.set_result(passed)
