"""One replica: sources, refresher, history, Flask and front, wired together."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector

from ..api.app import create_app
from ..api.paths import ROUTES
from ..fleet.snapshot import Timing
from ..front.connection import Connections
from ..front.front import Front
from ..front.metrics import RequestMetrics
from ..front.policy import Policy
from ..front.server import adopt, serve
from ..refresh.refresher import Refresher
from ..sources import Source


class Replica:
    def __init__(
        self,
        sources: Sequence[Source],
        timing: Timing,
        policy: Policy,
        state_dir: Path | None = None,
        clock: Callable[[], float] = time.monotonic,
        history_days: float | None = None,
    ) -> None:
        """Without `history_days` it keeps no history, and does not load SQLite."""
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        metrics = RequestMetrics()
        registry.register(metrics)
        if policy.access.verifier:
            registry.register(policy.access.verifier)
        self.refresher = Refresher(sources, timing, registry, clock, state_dir)
        self.history = None
        if history_days is not None:
            from ..history.recorder import History

            scopes = [source.scope for source in sources]
            self.history = History(self.refresher.store, scopes, registry, state_dir, history_days)
            self.refresher.subscribe(self.history.record)
        self.app = create_app(self.refresher, registry, policy.access.has_keys, self.history)
        self.front = Front(self.app, ROUTES, metrics, clock, policy)
        self._connections = Connections(self.front, policy)
        self._policy = policy

    async def serve(
        self, listeners: Sequence[socket.socket], stop: asyncio.Event, on_tick: Callable[[], None]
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
            await serve(listeners, self._connections, stop, on_tick)

    def adopt(self, stream: socket.socket) -> None:
        """Serve a socket that is already connected. Call it on the event loop, while `serve` runs."""
        adopt(stream, self._connections)

    def stop(self) -> None:
        """Stop refreshing, and finish writing to disk."""
        self.refresher.stop()
        if self.history:
            self.history.stop()
