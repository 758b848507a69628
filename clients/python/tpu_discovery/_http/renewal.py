"""Tokens that are renewed from a function, a file or a command.

A source is read on a thread of its own, which all callers share. A caller waits for it only until its own
deadline, and the result of a slow read is there for the next call.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from .._errors import DiscoveryError, Unavailable
from .._rules.backoff import backoff
from .._rules.times import format_time
from .cancelling import STEP, raise_if_set
from .token_sources import LONGEST_RUN, Command, NoToken, TokenSource
from .tokens import Token, Tokens

# All in seconds.
_EARLY = 120.0  # renew this long before `exp`: more than a long poll, a slow command and a wrong clock
_TRANSIT = 2.0  # a token must outlast its request by this much
_WITHOUT_EXPIRY = 300.0  # how long a token with no `exp` is kept
_SHORTEST = 1.0  # between reads, unless the token is refused
_LONGEST_PAUSE = 10.0  # between reads that fail
_WHILE_REFUSED = 5.0  # between reads, while the service refuses every token

_REMEMBERED = 8  # tokens


class _State(NamedTuple):
    """It is replaced whole, so a thread or a forked child never sees half of a change.

    Times are Unix seconds, as `exp` is. A monotonic clock would stand still while a laptop sleeps.
    """

    token: Token | None = None
    read_at: float = -math.inf
    renew_at: float = -math.inf
    expiry: float = math.inf
    failure: str | None = None  # of the last read
    pause: float = 0.0  # after the last read, before another that no refusal asks for
    failures: int = 0  # in a row


class _Read(NamedTuple):
    pid: int
    began: float
    done: threading.Event


class RenewedTokens(Tokens):
    """Tokens from a source. A pickle holds the source, and none of the tokens."""

    def __init__(self, source: TokenSource) -> None:
        super().__init__(source.name)
        self.source = source
        self._state = _State()
        self._read: _Read | None = None
        self._refused_at = -math.inf
        self._locks: dict[int, threading.RLock] = {}  # one for each process, as `fork` may copy a held one

    def __reduce__(self) -> tuple[type[RenewedTokens], tuple[TokenSource]]:
        return RenewedTokens, (self.source,)

    def get(self, deadline: float, hold: float = 0, cancel: threading.Event | None = None) -> Token:
        state, now = self._state, time.time()
        usable = state.token is not None and now < state.expiry
        too_short = state.expiry < now + hold + _TRANSIT
        finished = True
        if now >= state.renew_at or (hold and too_short):
            resting = 0 <= now - state.read_at < state.pause and (usable or not self.source.is_cheap)
            read = None if resting else self._start(state)
            if read and not usable:
                finished = _wait(read, deadline, cancel)
            elif read and (too_short or self.source.is_cheap):  # keep time to try the old token
                _wait(read, (time.monotonic() + deadline) / 2, cancel)
            state = self._state
        # A token that only this machine's clock takes for expired is sent, if the source has no better one.
        if state.token and (time.time() < state.expiry or (finished and not state.failure)):
            return state.token
        raise self._no_token(state.failure if finished else None)

    def after_refusal(self, refused: Token, deadline: float, cancel: threading.Event | None) -> Token:
        state = self._state
        if state.token == refused:
            rested = self.source.is_cheap or time.monotonic() - self._refused_at >= _WHILE_REFUSED
            read = self._start(state) if rested else self._read_in_progress()
            if read and not _wait(read, deadline, cancel):
                raise self._no_token(None)
            if rested:  # only now, so that other threads that were refused have joined the read
                self._refused_at = time.monotonic()
            state = self._state
            if state.failure:
                raise self._no_token(state.failure)
        return state.token or refused

    def processes(self) -> Collection[int]:
        return self.source.running if isinstance(self.source, Command) else ()

    def accepted(self) -> None:
        self._refused_at = -math.inf  # so that the next refusal renews the token at once

    def raise_if_expired(self, refused: Token, refusal: DiscoveryError) -> None:
        """An expired token is its source's failure, which may pass, and not a verdict on the caller.

        The service refuses a waiter the moment its token expires, when this clock may not have got there.
        """
        if refused.expiry < (math.inf if refusal.cause == "token_expired" else time.time()):
            raise self._no_token(
                f"gives one that expired at {format_time(refused.expiry)}. "
                "Check what renews it, and the clock."
            ) from None

    def _no_token(self, failure: str | None) -> Unavailable:
        late = "did not finish in time. Raise --timeout (timeout= in Python), or check what it waits for."
        return Unavailable(f"No token for the service: {self.name} {failure or late}", code="no_token")

    def _read_in_progress(self) -> _Read | None:
        read = self._read
        if read is None or read.pid != os.getpid() or read.done.is_set():
            return None
        # A function cannot be stopped, so one that hangs is left behind.
        return read if time.monotonic() - read.began < LONGEST_RUN + _SHORTEST else None

    def _start(self, seen: _State) -> _Read | None:
        """Return the read to wait for, or None if one has ended since the caller saw that state."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if (read := self._read_in_progress()) or self._state is not seen:
                return read
            self._read = read = _Read(os.getpid(), time.monotonic(), threading.Event())
        try:
            threading.Thread(target=self._run, args=(read,), name="tpu-discovery-token", daemon=True).start()
        except RuntimeError:  # Python 3.12.1 starts no thread in an `atexit` function
            self._run(read)
        return read

    def _run(self, read: _Read) -> None:
        try:
            state = self._state_with(Token(self.source.read()))
        except NoToken as failure:
            last = self._state
            pause = backoff(last.failures, _SHORTEST, _LONGEST_PAUSE)
            state = last._replace(
                read_at=time.time(), failure=str(failure), pause=pause, failures=last.failures + 1
            )
        if self._read is read:
            self._state = state
        read.done.set()

    def _state_with(self, token: Token) -> _State:
        self.seen = (token.text, *(text for text in self.seen if text != token.text))[:_REMEMBERED]
        now = time.time()
        # If it has expired already, this machine's clock may be wrong. Then only a refusal can tell.
        expiry = token.expiry if token.expiry > now else math.inf
        if self.source.is_cheap:
            keep = min(_SHORTEST, expiry - now)
        elif expiry == math.inf:
            keep = _WITHOUT_EXPIRY
        else:  # a source with a cache gives the same token again, and is then asked after half the time left
            keep = max(expiry - now - _EARLY, (expiry - now) / 2)
        return _State(token, now, now + keep, expiry, None, min(_SHORTEST, expiry - now))


def _wait(read: _Read, deadline: float, cancel: threading.Event | None) -> bool:
    """Return whether the read ended by the deadline."""
    while not read.done.wait(min(STEP, deadline - time.monotonic())) and time.monotonic() < deadline:
        raise_if_set(cancel)
    raise_if_set(cancel)
    return read.done.is_set()
