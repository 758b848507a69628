"""From a request to its reply."""

import asyncio
import contextlib
from collections.abc import Callable
from email.utils import formatdate
from wsgiref.types import WSGIApplication

from .answer import Answer
from .answers import Answers
from .metrics import RequestMetrics
from .render import Renderer
from .request import Request

Reply = tuple[bytes, bytes]
"""The head and the body."""

MISS_PATIENCE = 1.0  # seconds that a miss waits for its early refresh


class Front:
    """For the event loop's thread alone."""

    def __init__(self, app: WSGIApplication, metrics: RequestMetrics, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._metrics = metrics
        self._renderer = Renderer(app)
        self._answers = Answers(self._renderer, metrics, clock)
        self._misses: dict[asyncio.Event, Callable[[], bool]] = {}
        self.tick()

    def at_once(self, request: Request) -> Reply | None:
        """The reply, if it takes no rendering and no waiting. Most requests end here."""
        now = self._clock()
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
        answer = await self._answers.get(request)
        if answer.standing and answer.standing.miss:
            await self._look_again(answer)
            answer = await self._answers.get(request)
        return self.reply(request, answer, arrived)

    def reply(self, request: Request, answer: Answer, arrived: float) -> Reply:
        now = self._clock()
        unchanged = answer.status == 200 and answer.matches(request)
        self._metrics.observe(answer.route, 304 if unchanged else answer.status, now - arrived)
        return answer.reply(request, now, self._date, unchanged=unchanged)

    def refuse(self, request: Request, answer: Answer) -> Reply:
        return self.reply(request, answer, self._clock())

    def refreshed(self) -> None:
        """To be called after each refresh."""
        for event, over in self._misses.items():
            if over():
                event.set()

    def tick(self) -> None:
        """To be called each second."""
        self._date = f"Date: {formatdate(usegmt=True)}\r\n".encode()

    def close(self) -> None:
        self._renderer.close()

    async def _look_again(self, answer: Answer) -> None:
        """Wait for an early refresh: the TPU may have been created since the last listing."""
        arrived = answer.basis.ask_early() if answer.basis else None
        if arrived is None:
            return
        event = asyncio.Event()
        self._misses[event] = lambda: arrived() or self._found(answer)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(MISS_PATIENCE):
                    await event.wait()
        finally:
            del self._misses[event]

    def _found(self, answer: Answer) -> bool:
        return answer.basis is not None and not answer.basis.missing(self._clock())
