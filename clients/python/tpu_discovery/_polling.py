"""One question put to the service repeatedly: long polls, and the pauses that keep them from spinning."""

from __future__ import annotations

import math
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Union

from . import _answers
from ._errors import DiscoveryError, Gone, NotFound, NotReady, Unavailable
from ._results import Resolution
from ._transport.failover import Hold, Replicas
from ._transport.replies import Reply

Outcome = Union[Resolution, DiscoveryError]

# Under the 30 s after which many balancers give up. Also how long a silent replica can go unnoticed.
_LONGEST_HOLD = 25.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0
_BRIEF_PAUSE = 0.5  # the longest after an answer that was news, since more may follow
_BRIEF_DOUBTS = 16  # about as many brief pauses as a working service needs for its next listing
_LONGEST_RETRY_AFTER = 300
# How long a reply may take from the service to here. Only a held one needs the assumption.
_TRANSIT = 0.5


class Sighting(NamedTuple):
    """An outcome, and the bounds on our monotonic clock of when its listing was made."""

    outcome: Outcome
    etag: str | None = None
    earliest: float = -math.inf
    latest: float = math.inf


class Poll:
    """For one thread. The first request, and the first after any trouble, is not held.

    A held request cannot be told from a silent replica, so only a replica that has just answered gets one.
    """

    def __init__(
        self, replicas: Replicas, path: str, interpret: Callable[[Reply], Resolution], timeout: float
    ) -> None:
        self.held = False  # whether the last request asked to be held
        self._replicas = replicas
        self._path = path
        self._interpret = interpret
        self._timeout = timeout
        self._last: Sighting | None = None
        self._sent = 0.0
        self._resume = 0.0
        self._pause = _FIRST_PAUSE
        self._doubts = 0
        self._random = random.SystemRandom()  # jobs give every host the same seed

    def next(self, deadline: float = math.inf) -> Sighting:
        """Return by `deadline` plus the timeout. Raise only errors that time does not mend."""
        time.sleep(max(0, min(self._resume, deadline) - time.monotonic()))
        self._sent = time.monotonic()
        hold = self._hold(deadline - self._sent)
        self.held = hold is not None
        if self.held:  # the last answer was trusted
            self._doubts = 0
        try:
            seen = self._replicas.get(self._path, self._read, self._timeout, hold)
        except Unavailable as failure:
            seen = Sighting(failure)
        self._pace(seen, hold)
        self._last = seen
        return seen

    def distrust(self, *, briefly: bool) -> None:
        """The last answer may be out of date. Ask another replica, after a pause."""
        self._last = None
        self._replicas.pass_over()
        self._doubts += 1
        self._back_off(_BRIEF_PAUSE if briefly and self._doubts <= _BRIEF_DOUBTS else _LONGEST_PAUSE)

    def _hold(self, left: float) -> Hold | None:
        if self._last is None or self._last.etag is None or left < 0.001:
            return None
        # Half of what is left, so that a replica which falls silent leaves time for another.
        return Hold(self._last.etag, min(_LONGEST_HOLD, left / 2 if left > 1 else left))

    def _read(self, reply: Reply) -> Sighting:
        if reply.status == 304 and self.held and self._last:
            return self._sighting(self._last.outcome, self._last.etag, reply)
        if reply.status == 429:
            self._rest(_retry_after(reply) * self._random.uniform(1, 1.5))
        try:
            return self._sighting(self._interpret(reply), _etag(reply), reply)
        except (NotFound, NotReady, Gone) as refusal:
            return self._sighting(refusal, _etag(reply), reply)

    def _sighting(self, outcome: Outcome, etag: str | None, reply: Reply) -> Sighting:
        now, age = time.monotonic(), _answers.age(reply)  # whole seconds, rounded down
        written = max(self._sent, now - _TRANSIT) if self.held else self._sent
        return Sighting(outcome, etag, earliest=written - age - 1, latest=now - age)

    def _pace(self, seen: Sighting, hold: Hold | None) -> None:
        lasted = hold is not None and time.monotonic() - self._sent >= min(hold.seconds, _LONGEST_PAUSE)
        if lasted:
            self._pause = _FIRST_PAUSE
        if seen.etag is None:
            self._back_off(_LONGEST_PAUSE)
        elif hold and not lasted:
            self._back_off(_LONGEST_PAUSE if seen.etag == hold.etag else _BRIEF_PAUSE)

    def _back_off(self, longest: float) -> None:
        self._rest(min(self._pause, longest) * self._random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, max(self._pause, longest))

    def _rest(self, seconds: float) -> None:
        self._resume = max(self._resume, time.monotonic() + seconds)


def attempts(poll: Poll, wait: float) -> Iterator[Outcome]:
    """How things stand, at least once and then until `wait` seconds are over."""
    deadline = time.monotonic() + wait
    outcome = poll.next(deadline).outcome
    yield outcome
    while time.monotonic() < deadline:
        latest = poll.next(deadline).outcome
        # A service with no room for another waiter has not taken back what it said.
        if not (isinstance(latest, Unavailable) and latest.code == "too_many_requests"):
            outcome = latest
        yield outcome


def _etag(reply: Reply) -> str | None:
    etag = reply.headers.get("etag", "")
    return etag if re.fullmatch(r'(?:W/)?"[!#-~]{1,200}"', etag) else None


def _retry_after(reply: Reply) -> int:
    text = reply.headers.get("retry-after", "")
    return min(int(text), _LONGEST_RETRY_AFTER) if re.fullmatch(r"[0-9]{1,12}", text) else 1
