"""Requests that are held until something comes true. They hold no thread."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .contract import Epoch

Test = Callable[[], bool]

_AT_A_TIME = 100  # requests woken before other connections get a turn
_TURN = 0.002  # seconds of checking, likewise


@dataclass
class _Tests:
    """Those that have one epoch, each with its waiters in order of arrival."""

    waiters: dict[Test, dict[asyncio.Future[bool], None]] = field(default_factory=dict)
    checked_at: Hashable = None


class Waiters:
    """Those whose tests are equal, as one object's bound methods are, share one check.

    For the event loop's thread alone.
    """

    def __init__(self) -> None:
        self.released = False
        self._tests: dict[Epoch | None, _Tests] = {}
        self._sweep: asyncio.Task[None] | None = None
        self._sweep_wanted = False

    async def until(self, test: Test, deadline: float, epoch: Epoch | None = None) -> bool:
        """True once the test passes. False at the deadline, which is in the loop's time, or on release.

        With `epoch`, the test is repeated only when that gives another value.
        """
        loop = asyncio.get_running_loop()
        if self.released or loop.time() >= deadline:
            return False
        if test():
            return True
        waiter: asyncio.Future[bool] = loop.create_future()
        waiters = (self._tests.get(epoch) or self._tests.setdefault(epoch, _Tests())).waiters
        group = waiters.setdefault(test, {})
        group[waiter] = None
        timer = loop.call_at(deadline, _wake, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            del group[waiter]
            if not group:
                del waiters[test]

    def check_all(self) -> None:
        self._sweep_wanted = True
        if (self._sweep is None or self._sweep.done()) and any(t.waiters for t in self._tests.values()):
            self._sweep = asyncio.get_running_loop().create_task(self._sweep_while_wanted())

    def release(self) -> None:
        self.released = True
        for tests in self._tests.values():
            for group in tests.waiters.values():
                for waiter in group:
                    _wake(waiter, False)

    async def _sweep_while_wanted(self) -> None:
        while self._sweep_wanted:
            self._sweep_wanted = False
            for epoch, tests in list(self._tests.items()):
                if epoch is None or (value := epoch()) != tests.checked_at:
                    tests.checked_at = epoch and value
                    await _check_in_turns(tests)


async def _check_in_turns(tests: _Tests) -> None:
    turn, woken = time.monotonic(), 0
    for test, group in list(tests.waiters.items()):
        for waiter in list(group) if group and test() else ():
            _wake(waiter, True)
            if (woken := woken + 1) % _AT_A_TIME == 0:
                await asyncio.sleep(0)
        if time.monotonic() > turn + _TURN:
            await asyncio.sleep(0)
            turn = time.monotonic()


def _wake(waiter: asyncio.Future[bool], passed: bool) -> None:
    if not waiter.done():
        waiter.set_result(passed)
