"""From a request to its reply."""

import asyncio
from collections.abc import Callable
from email.utils import formatdate
from wsgiref.types import WSGIApplication

from .answer import Answer, Reply, problem, too_many
from .answers import READS, Answers
from .metrics import RequestMetrics
from .policy import Policy
from .render import Renderer
from .request import CLOSE, Request, Url, seconds
from .waiters import Waiters

# Seconds that a request waits for an early refresh, unless it gives a time of its own.
MISS_PATIENCE = 1.0
PREFER_FRESH_PATIENCE = 2.0
FRESH_PATIENCE = 5.0

_FRESH_APPLIED = b"Preference-Applied: fresh\r\n"


class Front:
    """For the event loop's thread alone."""

    def __init__(
        self, app: WSGIApplication, metrics: RequestMetrics, clock: Callable[[], float], policy: Policy
    ) -> None:
        self._max_waiters = policy.max_waiters
        self._gate = policy.gate
        self._clock = clock
        self._metrics = metrics
        self._renderer = Renderer(app, policy)
        self._answers = Answers(self._renderer, metrics, clock)
        self._waiters = Waiters()
        self._waiting = 0  # of those, the ones that `?wait=` holds
        metrics.max_waiters = policy.max_waiters
        metrics.waiters = lambda: self._waiting
        self.tick()

    def at_once(self, request: Request) -> Reply | None:
        """The reply, if it takes no rendering and no waiting. Most requests end here."""
        now = self._clock()
        if refusal := self._gate.refusal(request):
            return self.reply(request, refusal, now)
        if request.method not in READS or (b"prefer" in request.headers and _prefers_fresh(request)):
            return None
        answer = self._answers.kept(request.target, now)
        if answer is None or answer.per_host:
            url = Url(request.target)
            if url.wait is not None or url.fresh:
                return None
            answer = answer or self._answers.kept(url.shared, now)
            if answer is None or answer.per_host is None:
                return None
            answer = self._own(request, url, answer)
        self._metrics.hits += 1
        if answer.standing and answer.standing.miss:
            return None
        return self.reply(request, answer, now)

    async def in_time(self, request: Request) -> Reply:
        """The reply to a request that `at_once` left."""
        arrived, began, url = self._clock(), asyncio.get_running_loop().time(), Url(request.target)
        answer = await self._answer(request, url)
        wants_fresh = url.fresh or _prefers_fresh(request)
        if wants_fresh and answer.basis:
            patience = url.wait or _patience(request, FRESH_PATIENCE if url.fresh else PREFER_FRESH_PATIENCE)
            await self._waiters.until(answer.basis.ask_fresh().over, began + patience)
            answer = await self._answer(request, url)
        elif answer.basis and answer.standing and answer.standing.miss:
            basis, early = answer.basis, answer.basis.ask_for_miss()
            if not (url.wait and _holds_back(request, answer)):
                # The TPU may have been created since the last listing.
                patience = min(_patience(request, MISS_PATIENCE), MISS_PATIENCE)
                await self._waiters.until(lambda: early.over() or not basis.missing(), began + patience)
                answer = await self._answer(request, url)
        newer_than = arrived if url.fresh else None
        waits = bool(url.wait) and (_holds_back(request, answer) or self._too_old(answer, newer_than))
        if waits:
            answer = await self._wait(request, url, answer, began + (url.wait or 0), newer_than)
        if self._too_old(answer, newer_than):
            answer = _not_fresh(answer)
        lines = _FRESH_APPLIED if wants_fresh and answer.basis and self._is_newer(answer, arrived) else b""
        # Its token may have been withdrawn meanwhile. Time spent waiting for a listing is not latency.
        answer = self._gate.refusal(request) or answer
        start = self._clock() if waits or wants_fresh else arrived
        return self.reply(request, answer, start, lines, waited=waits and answer.basis is not None)

    def reply(
        self, request: Request, answer: Answer, arrived: float, lines: bytes = b"", *, waited: bool = False
    ) -> Reply:
        now = self._clock()
        # If-None-Match hides no error, except from a waiter, who has asked to hear only of a change.
        unchanged = (
            b"if-none-match" in request.headers
            and (answer.status == 200 or waited)
            and answer.matches(request)
        )
        self._metrics.observe(answer.route, 304 if unchanged else answer.status, now - arrived)
        return answer.reply(request, now, self._date + lines, unchanged=unchanged)

    def refuse(self, request: Request, answer: Answer) -> Reply:
        return self.reply(request, answer, self._clock())

    def refreshed(self) -> None:
        """To be called after each refresh."""
        self._waiters.check_all()

    def tick(self) -> None:
        """To be called each second."""
        self._date = f"Date: {formatdate(usegmt=True)}\r\n".encode()
        self._waiters.check_all()  # a listing expires with no refresh to announce it

    def release(self) -> None:
        """Give every waiter its answer as it stands, and hold no more."""
        self._waiters.release()

    def close(self) -> None:
        self._renderer.close()

    async def _answer(self, request: Request, url: Url) -> Answer:
        answer = await self._answers.get(request, url.shared)
        if answer.per_host:
            return self._own(request, url, answer)
        cannot_wait = answer.basis is None and (url.wait is not None or url.fresh is not None)
        if (cannot_wait and answer.status == 200) or (url.own and answer.status not in (400, 429)):
            return await self._answers.get(request, request.target)  # the route has no such parameter
        return answer

    def _own(self, request: Request, url: Url, shared: Answer) -> Answer:
        answer = shared.per_host(url.own, self._gate.caller(request)) if shared.per_host else None
        if answer and answer.basis is shared.basis:
            answer.standing = shared.standing
        return answer or shared

    async def _wait(
        self, request: Request, url: Url, answer: Answer, deadline: float, newer_than: float | None
    ) -> Answer:
        if self._waiting >= self._max_waiters:
            request.connection = CLOSE  # frees its descriptor
            detail = f"{self._max_waiters} requests are waiting already. Try again, or raise --max-waiters."
            return too_many(detail)
        self._waiting += 1
        try:
            in_time = True
            while in_time and (basis := answer.basis):
                if _holds_back(request, answer):
                    in_time = await self._waiters.until(basis.outdated, deadline, basis.epoch)
                elif newer_than is not None and self._too_old(answer, newer_than):
                    in_time = await self._waiters.until(self._relisted(answer, newer_than), deadline)
                else:
                    break
                answer = await self._answer(request, url)
        finally:
            self._waiting -= 1
        if self._waiters.released:
            request.connection = CLOSE
        return answer

    def _relisted(self, answer: Answer, time: float) -> Callable[[], bool]:
        return lambda: not answer.holds(self._clock()) or self._is_newer(answer, time)

    def _is_newer(self, answer: Answer, time: float) -> bool:
        """Whether the answer is from listings that began after that time, and have not failed since."""
        standing = answer.standing
        if standing is None or standing.since is None:
            return answer.status < 500
        return standing.read_at > time and self._clock() < standing.stale_at

    def _too_old(self, answer: Answer, newer_than: float | None) -> bool:
        return newer_than is not None and answer.status < 500 and not self._is_newer(answer, newer_than)


def _holds_back(request: Request, answer: Answer) -> bool:
    """Whether a waiter waits for another answer than this."""
    if answer.basis is None:
        return False
    return answer.matches(request) if b"if-none-match" in request.headers else answer.passing


def _prefers_fresh(request: Request) -> bool:
    return b"prefer" in request.headers and b"fresh" in request.preferences()


def _patience(request: Request, default: float) -> float:
    """RFC 7240. A client with a short timeout would take a held answer for an outage, and fall back."""
    given = seconds(request.preferences().get(b"wait", b""))
    return default if given is None else given


def _not_fresh(answer: Answer) -> Answer:
    detail = (
        "No new listing came in time; /scopes shows whether upstream is failing. "
        "Allow longer with wait=SECONDS, or leave out fresh=true to get the last listing's answer."
    )
    return problem(503, "unavailable", detail, ("Retry-After", "1"), route=answer.route)
