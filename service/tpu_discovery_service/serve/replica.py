"""One replica: sources, refresher, Flask and front, wired together."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector

from ..api.app import create_app
from ..fleet.snapshot import Timing
from ..front.front import Front
from ..front.metrics import RequestMetrics
from ..front.policy import Policy
from ..front.server import Listener, serve
from ..history.recorder import DEFAULT_DAYS
from ..refresh.refresher import Refresher
from ..sources import Source


class Replica:
    def __init__(
        self,
        sources: Sequence[Source],
        timing: Timing,
        policy: Policy,
        state_dir: Path | None,
        clock: Callable[[], float] = time.monotonic,
        history_days: float = DEFAULT_DAYS,
    ) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        metrics = RequestMetrics()
        registry.register(metrics)
        if policy.access.verifier:
            registry.register(policy.access.verifier)
        self.refresher = Refresher(sources, timing, registry, clock, state_dir, history_days)
        self.app = create_app(self.refresher, registry, policy.access.has_keys)
        self.front = Front(self.app, metrics, clock, policy)
        self._policy = policy

    async def serve(
        self, listeners: Sequence[Listener], stop: asyncio.Event, on_tick: Callable[[], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def refreshed() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.front.refreshed)

        self.refresher.store.subscribe(refreshed)
        with (
            verifier.fetching_keys()
            if (verifier := self._policy.access.verifier)
            else contextlib.nullcontext()
        ):
            await serve(listeners, self.front, self._policy, stop, on_tick)
