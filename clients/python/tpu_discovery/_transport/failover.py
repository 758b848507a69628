"""One call across the replicas, within one deadline."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .._errors import DiscoveryError, Unavailable
from .dialer import Dialer, Exchange
from .replies import NoAnswer, Reply

T = TypeVar("T")

# Unlike select, poll takes any descriptor; unlike epoll, it needs no descriptor of its own.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Replicas:
    """Asks replicas in turn, starting with the last one that answered.

    Each has an equal share of the remaining time to itself. A silent one is not hung up on when the next is
    asked: a slow "not found" must not turn into an outage just because there are many replicas.
    """

    def __init__(self, dialers: Sequence[Dialer]) -> None:
        self._dialers = tuple(dialers)
        self._first = 0  # only a hint, so threads may race for it and `fork` finds no lock held

    def get(self, path: str, interpret: Callable[[Reply], T], timeout: float) -> T:
        """Return or raise what `interpret` makes of the first reply for which it does not raise NoAnswer."""
        deadline = time.monotonic() + timeout
        first = self._first
        order = self._dialers[first:] + self._dialers[:first]
        call = _Call(interpret, self._prefer)
        try:
            for asked, dialer in enumerate(order):
                now = time.monotonic()
                turn_ends = now + (deadline - now) / (len(order) - asked)
                if call.send(dialer, path, turn_ends) or dialer is order[-1]:
                    call.listen(turn_ends, None if dialer is order[-1] else dialer)
                if call.answers:
                    return call.answers[0]
        finally:
            call.close()
        raise _outage(call.failures, timeout)

    def _prefer(self, dialer: Dialer) -> None:
        self._first = self._dialers.index(dialer)


class _Call(Generic[T]):
    """The requests in flight for one call, and what became of the others."""

    def __init__(self, interpret: Callable[[Reply], T], on_answer: Callable[[Dialer], None]) -> None:
        self.answers: list[T] = []
        self.failures: dict[Dialer, NoAnswer | None] = {}  # None while a replica is silent
        self._interpret = interpret
        self._on_answer = on_answer
        self._open: dict[Dialer, Exchange] = {}
        self._selector: selectors.BaseSelector = _Selector()

    def send(self, dialer: Dialer, path: str, deadline: float) -> bool:
        try:
            self._open[dialer] = dialer.send(path, deadline)
        except NoAnswer as failure:
            self.failures[dialer] = failure
            return False
        self.failures[dialer] = None
        self._selector.register(self._open[dialer], selectors.EVENT_READ, dialer)
        return True

    def listen(self, deadline: float, turn: Dialer | None) -> None:
        """Read from all until one answers, the time is up, or the one whose turn it is fails."""
        while turn in self._open if turn else self._open:
            left = deadline - time.monotonic()
            for key, _ in self._selector.select(max(left, 0)):
                self._advance(key.data)
                if self.answers:
                    return
            if left <= 0:
                return

    def close(self) -> None:
        for exchange in self._open.values():
            exchange.close()
        self._selector.close()

    def _advance(self, dialer: Dialer) -> None:
        try:
            reply = self._open[dialer].advance()
            if reply is None:
                return
            self.answers.append(self._interpret(reply))
        except NoAnswer as failure:
            self.failures[dialer] = failure
            self._selector.unregister(self._open[dialer])
            self._open.pop(dialer).close()
            return
        except DiscoveryError:  # a refusal is an answer too
            self._on_answer(dialer)
            raise
        self._on_answer(dialer)


def _outage(failures: dict[Dialer, NoAnswer | None], timeout: float) -> Unavailable:
    silent = f"did not answer in time (timeout {timeout:g} s)"
    account = "; ".join(f"{dialer.url} {failure or silent}" for dialer, failure in failures.items())
    refusal = next((failure.refusal for failure in failures.values() if failure and failure.refusal), None)
    if refusal is None:
        return Unavailable(f"The service at {account}. Start it, or check the URL (TPU_DISCOVERY_URL).")
    detail = f"The service at {account}: {str(refusal).rstrip('.')}."
    return Unavailable(detail, code=refusal.code, problem=refusal.problem)
