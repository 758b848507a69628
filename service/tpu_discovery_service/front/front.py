"""From a request to its reply."""

import asyncio
import contextlib
from collections.abc import Callable
from email.utils import formatdate
from wsgiref.types import WSGIApplication

from .answer import Answer, too_many
from .answers import Answers
from .metrics import RequestMetrics
from .policy import Policy
from .render import Renderer
from .request import CLOSE, Request
from .waiters import Waiters, without_wait

Reply = tuple[bytes, bytes]
"""The head and the body."""

MISS_PATIENCE = 1.0  # seconds that a miss waits for its early refresh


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
        self._misses: dict[asyncio.Event, Callable[[], bool]] = {}
        self._waiters = Waiters(self._answers, clock)
        metrics.max_waiters = policy.max_waiters
        metrics.waiters = lambda: self._waiters.count
        self.tick()

    def at_once(self, request: Request) -> Reply | None:
        """The reply, if it takes no rendering and no waiting. Most requests end here."""
        now = self._clock()
        if refusal := self._gate.refusal(request):
            return self.reply(request, refusal, now)
        answer = self._answers.kept(request, now)
        if answer is None:
            return None
        self._metrics.hits += 1
        if answer.standing and answer.standing.miss:
            return None
        return self.reply(request, answer, now)

    async def in_time(self, request: Request) -> Reply:
        """The reply to a request that `at_once` left."""
        arrived = self._clock()
        plain, seconds = (b"wait=" in request.target and without_wait(request)) or (request, 0.0)
        answer = await self._answers.get(plain)
        if plain is not request and answer.basis is None and answer.status == 200:
            answer = await self._answers.get(request)  # a route that cannot wait says so
        if seconds and _holds_back(request, answer):
            return await self._wait(request, plain, answer, seconds)
        if answer.standing and answer.standing.miss:
            await self._look_again(answer, 0 if _in_a_hurry(request) else MISS_PATIENCE)
            answer = await self._answers.get(plain)
        return self.reply(request, self._gate.refusal(request) or answer, arrived)

    def reply(self, request: Request, answer: Answer, arrived: float, *, waited: bool = False) -> Reply:
        now = self._clock()
        # If-None-Match hides no error, except from a waiter, who has asked to hear only of a change.
        unchanged = (answer.status == 200 or waited) and answer.matches(request)
        self._metrics.observe(answer.route, 304 if unchanged else answer.status, now - arrived)
        return answer.reply(request, now, self._date, unchanged=unchanged)

    def refuse(self, request: Request, answer: Answer) -> Reply:
        return self.reply(request, answer, self._clock())

    def refreshed(self) -> None:
        """To be called after each refresh."""
        for event, over in self._misses.items():
            if over():
                event.set()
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

    async def _wait(self, request: Request, plain: Request, answer: Answer, seconds: float) -> Reply:
        if self._waiters.count >= self._max_waiters:
            request.connection = CLOSE  # frees its descriptor
            detail = f"{self._max_waiters} requests are waiting already. Try again, or raise --max-waiters."
            return self.refuse(request, too_many(detail))
        if answer.basis and answer.standing and answer.standing.miss:
            answer.basis.ask_early()
        deadline = asyncio.get_running_loop().time() + seconds
        while _holds_back(request, answer) and not self._waiters.released:
            newer = await self._waiters.next_answer(plain, answer, deadline)
            answer = newer or await self._answers.get(plain)
            if newer is None:
                break
        if self._waiters.released:
            request.connection = CLOSE
        if refusal := self._gate.refusal(request):  # its token was withdrawn meanwhile
            return self.refuse(request, refusal)
        # Time spent waiting is not latency.
        return self.reply(request, answer, self._clock(), waited=True)

    async def _look_again(self, answer: Answer, patience: float) -> None:
        """Wait for an early refresh: the TPU may have been created since the last listing."""
        arrived = answer.basis.ask_early() if answer.basis else None
        if arrived is None:
            return
        event = asyncio.Event()
        self._misses[event] = lambda: arrived() or self._found(answer)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await event.wait()
        finally:
            del self._misses[event]

    def _found(self, answer: Answer) -> bool:
        return answer.basis is not None and not answer.basis.missing(self._clock())


def _holds_back(request: Request, answer: Answer) -> bool:
    """Whether a waiter waits for another answer than this."""
    if answer.basis is None:
        return False
    return answer.matches(request) if b"if-none-match" in request.headers else answer.passing


def _in_a_hurry(request: Request) -> bool:
    """RFC 7240. A client with a short timeout would take a held 410 for an outage, and fall back."""
    return b"wait=0" in request.headers.get(b"prefer", b"").replace(b" ", b"").split(b",")
