"""One call across the replicas, within one deadline."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from .._errors import Denied, DiscoveryError, Unavailable, reworded
from .cancelling import STEP, raise_if_set
from .tokens import Token, Tokens
from .transport import BaseUrl, ConnectionPool, NoAnswer, PendingRequest, Reply

T = TypeVar("T")
Fresh = Literal["prefer", "insist"]

UNREACHABLE = "unreachable"  # the cause of an outage in which no replica answered
LONGEST_PREFERENCE = 10.0  # seconds to wait for a fresh answer when an older one would do
# Many load balancers time out at 30 s. This is also how long a hung replica can go unnoticed.
LONGEST_HOLD = 25.0
# A replica that turns stale does not end a long poll. So polls are shorter if there are other replicas.
_HOLD_AMONG_REPLICAS = 10.0
# The end of each wait is timed separately. A process that was suspended past its deadline then still gets
# this long to read a reply that arrived meanwhile.
_LAST_WAIT = 0.05


class Hold(NamedTuple):
    """A long poll: asks a replica to hold the request for up to `seconds`.

    The replica holds it while its answer has this ETag. With no ETag, it does so until it has a fresh answer
    if the call asks for one, and otherwise until it has anything to give.
    """

    etag: str | None
    seconds: float


class Replicas:
    """Asks replicas in turn, starting with the last one that answered.

    Each gets an equal share of the remaining time before the next is asked. Its request stays open after
    that, so that a slow "not found" does not turn into an outage just because there are many replicas.
    """

    def __init__(self, replicas: Sequence[ConnectionPool], tokens: Tokens) -> None:
        self.tokens = tokens
        self._replicas = tuple(replicas)
        self._first = 0  # only a hint, so it needs no lock, which `fork` could copy while held

    def __len__(self) -> int:
        return len(self._replicas)

    @property
    def longest_hold(self) -> float:
        return LONGEST_HOLD if len(self) == 1 else _HOLD_AMONG_REPLICAS

    def get(
        self,
        path: str,
        interpret: Callable[[Reply], T],
        timeout: float,
        hold: Hold | None = None,
        fresh: Fresh | None = None,
        cancel: threading.Event | None = None,
    ) -> T:
        """Return or raise what `interpret` makes of the first reply for which it does not raise NoAnswer.

        Only the first replica is asked to hold, and the time for which it does so is added to `timeout`.
        Getting a token counts towards `timeout`. After a 401, the call is made once more with a new one.
        """
        began, held, tokens = time.monotonic(), hold.seconds if hold else 0, self.tokens
        deadline, refused = began + timeout, False

        def read(reply: Reply) -> T:
            nonlocal refused
            refused |= reply.status == 401  # also from a gateway, whose reply is not this API's
            if reply.status != 401:
                tokens.accepted()
            return interpret(tokens.hidden_in(reply))

        def ask(token: Token | None, hold: Hold | None) -> T:
            return self._ask_each(path, read, token, deadline, timeout, hold, fresh, cancel)

        token = tokens.get(deadline, held, cancel)
        sent = time.monotonic()
        try:
            return ask(token, hold)
        except (Denied, Unavailable) as error:
            if not (refused and token):
                raise _after_slow_token(error, sent - began, timeout) from None
            refusal = error
        deadline += min(held, time.monotonic() - sent)
        if (renewed := tokens.after_refusal(token, deadline, cancel)) != token:
            refused = False
            try:
                return ask(renewed, None)
            except (Denied, Unavailable) as error:
                refusal = error
        if refused:
            tokens.raise_if_expired(renewed, refusal)
        raise refusal

    def _ask_each(
        self,
        path: str,
        interpret: Callable[[Reply], T],
        token: Token | None,
        deadline: float,
        timeout: float,
        hold: Hold | None,
        fresh: Fresh | None,
        cancel: threading.Event | None,
    ) -> T:
        # What getting the token has left of the timeout. Rounded, so that 2 s do not become less than 2.
        allowed = round(deadline - time.monotonic(), 1)
        first = self._first
        order = self._replicas[first:] + self._replicas[:first]
        # Not SimpleQueue, whose `get` can block forever when its timeout is very short.
        finished: queue.Queue[PendingRequest] = queue.Queue()
        requests: list[PendingRequest] = []
        failures: dict[PendingRequest, NoAnswer] = {}
        try:
            for replica in order:
                raise_if_set(cancel)
                now = time.monotonic()
                share = (deadline - now) / (len(order) - len(requests))
                held = hold.seconds if hold else 0
                target, headers = _path_and_headers(path, hold, fresh, deadline - now, min(timeout, allowed))
                headers.update(_authorization(replica.url, token))
                requests.append(current := PendingRequest(replica, target, headers, share, finished.put))
                current.start(now + share + held)
                for request in _during_turn(current, now + share, held, finished, cancel):
                    try:
                        return self._accept(request, interpret)
                    except NoAnswer as failure:
                        failures[request] = failure
                        request.close()
                    if len(failures) == len(order) or (request is current and replica is not order[-1]):
                        break
                deadline += min(held, time.monotonic() - now)
                hold = None
            errors = {each.pool: failures.get(each) or each.timeout_error(timeout) for each in requests}
            raise _outage(errors)
        finally:
            for request in requests:
                request.close()

    def pass_over(self) -> None:
        """Start the next call with another replica, and reconnect so that a load balancer chooses again."""
        self._replicas[self._first].close()
        self._first = (self._first + 1) % len(self._replicas)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _accept(self, request: PendingRequest, interpret: Callable[[Reply], T]) -> T:
        try:
            answer = interpret(request.reply())
        except DiscoveryError:  # an error such as "not found" is an answer too
            self._prefer(request)
            raise
        self._prefer(request)
        return answer

    def _prefer(self, request: PendingRequest) -> None:
        # Other connections are closed: behind a load balancer, a new one may reach a better replica.
        request.keep_alive()
        self._first = self._replicas.index(request.pool)


def time_for_fresh(fresh: Fresh, left: float) -> float:
    """Return how long a replica may wait for a new listing, out of the seconds that are left of a call."""
    return min(left / 2, LONGEST_PREFERENCE) if fresh == "prefer" else min(left * 0.85, 300)


def _during_turn(
    current: PendingRequest,
    deadline: float,
    held: float,
    finished: queue.Queue[PendingRequest],
    cancel: threading.Event | None,
) -> Iterator[PendingRequest]:
    """Yield requests as they finish. A long poll gets `held` more seconds, unless it is stuck connecting."""
    yield from _until(deadline, finished, cancel)
    if held and current.was_sent:
        yield from _until(deadline + held, finished, cancel)


def _until(
    deadline: float, finished: queue.Queue[PendingRequest], cancel: threading.Event | None
) -> Iterator[PendingRequest]:
    """Yield requests as they finish, until the deadline."""
    left = max(deadline - time.monotonic(), 0)
    for seconds in (max(left - _LAST_WAIT, 0), min(left, _LAST_WAIT)):
        end = time.monotonic() + seconds
        while request := _next_finished(end, finished, cancel):
            yield request


def _next_finished(
    deadline: float, finished: queue.Queue[PendingRequest], cancel: threading.Event | None
) -> PendingRequest | None:
    while True:
        left = max(deadline - time.monotonic(), 0)
        seconds = left if cancel is None else min(left, STEP)
        try:
            request = finished.get(timeout=seconds)
        except queue.Empty:
            request = None
        raise_if_set(cancel)  # even if a request has finished: its failure could start the fallback
        if request or seconds == left:
            return request


def _path_and_headers(
    path: str, hold: Hold | None, fresh: Fresh | None, left: float, timeout: float
) -> tuple[str, dict[str, str]]:
    """Return the path and the extra headers of one replica's request."""
    joined = path + ("&" if "?" in path else "?")
    if hold and (hold.etag or not fresh):
        return f"{joined}wait={hold.seconds:.3f}", {"If-None-Match": hold.etag} if hold.etag else {}
    preferences = ["fresh"] if fresh == "prefer" else []
    if fresh:
        preferences.append(f"wait={hold.seconds if hold else time_for_fresh(fresh, max(left, 0)):.3f}")
    elif timeout < 2:
        # The service may take a second over a 404 or 410, and timing out on that would mean falling back.
        preferences.append("wait=0")
    headers = {"Prefer": ", ".join(preferences)} if preferences else {}
    return f"{joined}fresh=true" if fresh == "insist" else path, headers


def _authorization(url: BaseUrl, token: Token | None) -> dict[str, str]:
    if token is None:
        return {}
    # Cloud Run strips the signature from the token that it checks. Given both headers, it checks the second.
    on_cloud_run = url.host.lower().rstrip(".").endswith(".run.app")
    names = ("Authorization", "X-Serverless-Authorization") if on_cloud_run else ("Authorization",)
    return dict.fromkeys(names, f"Bearer {token.text}")


def _after_slow_token(error: DiscoveryError, seconds: float, timeout: float) -> DiscoveryError:
    """Say so if the service had little time to answer in."""
    if error.problem or seconds < timeout / 2:
        return error
    return reworded(
        error, f"{error} Getting the token took {seconds:.1f} s, so the timeout may be too short."
    )


def _outage(failures: dict[ConnectionPool, NoAnswer]) -> DiscoveryError:
    """Return the error for a call that no replica answered. It says what happened to each."""
    causes = "; ".join(f"{replica.url} {failure}" for replica, failure in failures.items())
    refusals = [failure.refusal for failure in failures.values() if failure.refusal]
    if not refusals:
        fix = "Start it with `tpu-discovery serve`, or check the URL (TPU_DISCOVERY_URL)."
        return Unavailable(f"The service at {causes}. {fix}", cause=UNREACHABLE)
    # A 429 wins, since it prevents the fallback: a busy replica may know that those addresses are dead.
    refusal = max(refusals, key=lambda each: each.code == "too_many_requests")
    return reworded(refusal, f"{str(refusal).rstrip('.')}. The service at {causes}.")
