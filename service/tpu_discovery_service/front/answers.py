"""The response cache: Flask renders each distinct answer once."""

import asyncio
from collections.abc import Callable

from cachetools import LRUCache

from .answer import Answer
from .metrics import RequestMetrics
from .render import Renderer
from .request import Request

CACHE_BYTES = 48 * 2**20
ERROR_BYTES = 16 * 2**20  # kept apart, so that endless unknown names push out no answer
_OVERHEAD = 3000  # bytes that a kept answer's headers, basis and objects take, measured and rounded up
_READS = (b"GET", b"HEAD")

_Cache = LRUCache[bytes, tuple[Answer, int]]


class Answers:
    """Nothing is invalidated. A kept answer is checked against its basis at each use, so none can outlive it.

    For the event loop's thread alone.
    """

    def __init__(self, renderer: Renderer, metrics: RequestMetrics, clock: Callable[[], float]) -> None:
        self._renderer = renderer
        self._metrics = metrics
        self._clock = clock
        self._kept: _Cache = LRUCache(CACHE_BYTES, lambda entry: entry[1])
        self._errors: _Cache = LRUCache(ERROR_BYTES, lambda entry: entry[1])
        self._rendering: dict[bytes, asyncio.Future[Answer]] = {}

    def kept(self, request: Request, now: float) -> Answer | None:
        if request.method not in _READS:
            return None
        try:
            answer = self._kept[request.target][0]
        except KeyError:
            if request.target not in self._errors:
                return None
            answer = self._errors[request.target][0]
        return answer if answer.holds(now) else None

    async def get(self, request: Request) -> Answer:
        """An answer that was true at some moment after this call began."""
        if request.method not in _READS:
            return await self._render(request)
        if answer := self.kept(request, self._clock()):
            return answer
        # A rendering that began before this call serves only if it still holds. Any later one serves.
        for began_later in (False, True):
            if rendering := self._rendering.get(request.target):
                if rendering.done():  # its callback has yet to run, and the next pass must not meet it again
                    self._keep(request.target, rendering)
                answer = await asyncio.shield(rendering)
                if answer.basis is None:
                    return await self._render(request)
                if answer.holds(self._clock()) or began_later:
                    return answer
        rendering = self._rendering[request.target] = self._render(request)
        rendering.add_done_callback(lambda done: self._keep(request.target, done))
        return await asyncio.shield(rendering)

    def _render(self, request: Request) -> asyncio.Future[Answer]:
        self._metrics.renders += 1
        return self._renderer.render(request)

    def _keep(self, target: bytes, done: asyncio.Future[Answer]) -> None:
        if self._rendering.get(target) is not done:  # dealt with already
            return
        del self._rendering[target]
        self._kept.pop(target, None)
        self._errors.pop(target, None)
        if done.cancelled() or done.exception():
            return
        answer = done.result()
        # The basis keeps the parsed target, which takes several times its length.
        size = len(answer.body) + 8 * len(target) + _OVERHEAD
        cache = self._kept if answer.status == 200 else self._errors
        if answer.basis and size <= cache.maxsize:
            cache[target] = answer, size
        self._metrics.cache_bytes = self._kept.currsize + self._errors.currsize
