"""One call across the replicas, within one deadline."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from .._errors import DiscoveryError, Unavailable
from .dialer import Dialer, Exchange
from .replies import NoAnswer, Reply
from .sockets import readable

T = TypeVar("T")


class Hold(NamedTuple):
    """Asks a replica to keep the request for up to `seconds`, while its answer has this ETag."""

    etag: str
    seconds: float


class Replicas:
    """Asks replicas in turn, starting with the last one that answered.

    Each has an equal share of the remaining time to itself. A silent one is not hung up on when the next is
    asked: a slow "not found" must not turn into an outage just because there are many replicas.
    """

    def __init__(self, dialers: Sequence[Dialer]) -> None:
        self._dialers = tuple(dialers)
        self._first = 0  # only a hint, so threads may race for it and `fork` finds no lock held

    def get(self, path: str, interpret: Callable[[Reply], T], timeout: float, hold: Hold | None = None) -> T:
        """Return or raise what `interpret` makes of the first reply for which it does not raise NoAnswer.

        Only the first replica is asked to hold, and the time for which it does so is added to `timeout`.
        """
        deadline = time.monotonic() + timeout
        first = self._first
        order = self._dialers[first:] + self._dialers[:first]
        call = _Call(interpret, self._prefer)
        try:
            for asked, dialer in enumerate(order):
                now = time.monotonic()
                share = (deadline - now) / (len(order) - asked)
                held = hold.seconds if hold else 0
                if (
                    call.send(dialer, _request(dialer, path, hold, timeout), now + share)
                    or dialer is order[-1]
                ):
                    call.listen(now + share + held, None if dialer is order[-1] else dialer, share)
                if call.answers:
                    return call.answers[0]
                deadline += min(held, time.monotonic() - now)
                hold = None
        finally:
            call.close()
        raise _outage(call.failures, timeout)

    def pass_over(self) -> None:
        """Start the next call with another replica, and let a balancer in front of this one choose again."""
        self._dialers[self._first].close()
        self._first = (self._first + 1) % len(self._dialers)

    def close(self) -> None:
        for dialer in self._dialers:
            dialer.close()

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

    def send(self, dialer: Dialer, request: bytes, deadline: float, *, reuse: bool = True) -> bool:
        try:
            self._open[dialer] = dialer.send(request, deadline, reuse=reuse)
        except NoAnswer as failure:
            self.failures[dialer] = failure
            return False
        self.failures[dialer] = None
        return True

    def listen(self, deadline: float, turn: Dialer | None, to_connect: float) -> None:
        """Read from all until one answers, the time is up, or the one whose turn it is fails."""
        while turn in self._open if turn else self._open:
            left = deadline - time.monotonic()
            for dialer in self._readable(max(left, 0)):
                self._advance(dialer, min(deadline, time.monotonic() + to_connect))
                if self.answers:
                    return
            if left <= 0:
                return

    def close(self) -> None:
        for exchange in self._open.values():
            exchange.close()

    def _readable(self, seconds: float) -> list[Dialer]:
        dialers = {exchange.fileno(): dialer for dialer, exchange in self._open.items()}
        return [dialers[descriptor] for descriptor in readable(dialers, seconds)]

    def _advance(self, dialer: Dialer, connect_by: float) -> None:
        exchange = self._open[dialer]
        try:
            reply = exchange.advance()
            if reply is None:
                return
            self.answers.append(self._interpret(reply))
        except NoAnswer as failure:
            self.failures[dialer] = failure
            self._open.pop(dialer).close()
            if exchange.may_repeat:
                self.send(dialer, exchange.request, connect_by, reuse=False)
            return
        except DiscoveryError:  # a refusal is an answer too
            self._accept(dialer)
            raise
        self._accept(dialer)

    def _accept(self, dialer: Dialer) -> None:
        """Only a connection that answered is kept: behind a balancer, a new one may find a better replica."""
        dialer.keep(self._open.pop(dialer))
        self._on_answer(dialer)


def _request(dialer: Dialer, path: str, hold: Hold | None, timeout: float) -> bytes:
    if hold is None:
        # The service may take a second over a 404 or 410. Giving up on that would mean falling back.
        return dialer.request(path, "Prefer: wait=0\r\n" if timeout < 2 else "")
    wait = f"{'&' if '?' in path else '?'}wait={hold.seconds:.3f}"
    return dialer.request(path + wait, f"If-None-Match: {hold.etag}\r\n")


def _outage(failures: dict[Dialer, NoAnswer | None], timeout: float) -> Unavailable:
    silent = f"did not answer in time (timeout {timeout:g} s)"
    account = "; ".join(f"{dialer.url} {failure or silent}" for dialer, failure in failures.items())
    refusal = next((failure.refusal for failure in failures.values() if failure and failure.refusal), None)
    if refusal is None:
        return Unavailable(f"The service at {account}. Start it, or check the URL (TPU_DISCOVERY_URL).")
    detail = f"The service at {account}: {str(refusal).rstrip('.')}."
    return Unavailable(detail, code=refusal.code, problem=refusal.problem)
