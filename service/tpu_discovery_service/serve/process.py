"""Runs one replica as gunicorn's only worker. gunicorn restarts it if it dies or hangs."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import uvloop
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.workers.base import Worker

from tpu_discovery import InvalidRequest
from tpu_discovery._rules.addresses import join_endpoint

from ..front.access import AcceptedTokens, AccessControl
from ..front.policy import Certificate, Policy, Timeouts
from ..sources import Source
from . import logs
from .settings import Settings
from .sources import load_sole_file, open_sources

if TYPE_CHECKING:
    from .replica import Replica

_log = logging.getLogger(__name__)

# Seconds that callers queue on the socket for the first listings, before they hear "still loading".
_FIRST_LISTING_TIMEOUT = 2.0
# The kernel queues 4,096 new connections for each listener, and makes any more retry a second later. A large
# job connects faster than it can be answered, so with one listener it would shut out other callers.
_LISTENERS = 8

_SPARE_FILES = 256  # descriptors kept for upstreams, probes and requests that do not wait
_MOST_OTHER_CONNECTIONS = 20_000  # that are not waiters
MOST_SCOPES = 1024  # refreshing more than this at the default interval takes too much of the replica's core


def run(settings: Settings) -> None:
    """Serve until a signal ends the process. Raises InvalidRequest if it cannot start."""
    try:  # here, so that a new worker always has a good certificate
        certificate = Certificate(*settings.access.tls) if settings.access.tls else None
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    listeners = _listen(settings)
    logs.configure()
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC writes its notes straight to standard error
    _Application(settings, certificate, listeners, load_sole_file(settings)).run()


def raise_file_limit(wanted: int) -> tuple[int, int]:
    """Raise the file limit as far as allowed. Return the most waiters, and the most connections in all."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, wanted + _SPARE_FILES):  # macOS refuses an unlimited soft limit
        with contextlib.suppress(ValueError, OSError):
            if limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
    spare = min(_SPARE_FILES, soft // 2)
    fitting = min(wanted, soft - spare)
    if fitting < wanted:
        fields = {"event": "waiters_limited", "max_waiters": fitting}
        message = "The limit of %d open files leaves room for %d waiters. For more, raise `ulimit -Hn`."
        _log.info(message, soft, fitting, extra={"fields": fields})
    return fitting, min(fitting + _MOST_OTHER_CONNECTIONS, soft - spare // 2)


def _listen(settings: Settings) -> list[socket.socket]:
    shown = join_endpoint(*settings.bind)
    try:
        family, _, _, _, address = min(socket.getaddrinfo(*settings.bind, type=socket.SOCK_STREAM))
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.access.may_leave_loopback):
            raise InvalidRequest(
                f"--bind {shown} would show the fleet to anyone who can reach it. "
                "Add --identity, --token-file or --allow-network, or else --allow-unauthenticated."
            )
        listen = partial(socket.create_server, family=family, dualstack_ipv6=address[0] == "::")
        with listen(address) as trial:  # fails if the port is in use, which SO_REUSEPORT would hide
            address = trial.getsockname()
        return [listen(address, backlog=socket.SOMAXCONN, reuse_port=True) for _ in range(_LISTENERS)]
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InvalidRequest(f"Cannot listen on {shown}: {cause}. Choose another --bind.") from None


def _warn_of_too_many_scopes(count: int) -> None:
    if count > MOST_SCOPES:
        message = "%d scopes are over the limit of %d, so listings may be late. Leave out --zone, to list "
        message += "each project's zones together, or divide the projects among services."
        _log.warning(message, count, MOST_SCOPES, extra={"fields": {"event": "too_many_scopes"}})


def _tune_for_latency() -> None:
    """Keep refreshes and the garbage collector from holding up answers. Call it once all is imported."""
    # The event loop waits this long for the GIL each time that a refresh holds it.
    sys.setswitchinterval(0.0005)
    # Modules live for ever, so no collection need walk them. The service makes almost no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def _terminate(_: object) -> None:
    """On a terminal, HUP means that the terminal has closed, not that the worker should be replaced."""
    os.kill(os.getpid(), signal.SIGTERM)


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(
        self,
        settings: Settings,
        certificate: Certificate | None,
        listeners: list[socket.socket],
        sole_file: Source | None,
    ) -> None:
        self.settings = settings
        self._certificate = certificate
        self._sole_file = sole_file  # the worker inherits it, so that a large file is not parsed twice
        self.stack = ExitStack()
        # A reload keeps the sockets if this is unchanged.
        self._bind = [f"fd://{each.detach()}" for each in listeners]
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": self._bind,
            "workers": 1,
            "worker_class": _Worker,
            "logger_class": _Logger,
            "graceful_timeout": 10,
            "on_reload": _terminate if sys.stderr.isatty() else lambda _: None,
            "control_socket_disable": True,
            # The heartbeat file needs a writable folder that no disk can stall.
            "worker_tmp_dir": "/dev/shm" if os.access("/dev/shm", os.W_OK) else None,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> "Replica":
        """Called in the worker: Google's clients must not exist before the fork."""
        from ..api.paths import OPEN_PATHS
        from .replica import Replica

        logs.write_in_background()
        sources = [self._sole_file] if self._sole_file else open_sources(self.settings, self.stack)
        _warn_of_too_many_scopes(len(sources))
        settings = self.settings
        waiters, connections = raise_file_limit(settings.max_waiters)
        access, certificate = settings.access, self._certificate
        tokens = AcceptedTokens(access.token_file) if access.token_file else None
        verifier = None
        if access.issuers:
            from .identity import open_verifier

            verifier = open_verifier(access)
        local_name = None if access.may_leave_loopback else settings.bind[0]
        control = AccessControl(tokens, access.networks, access.proxies, OPEN_PATHS, verifier, local_name)
        policy = Policy(
            path_prefix=settings.path_prefix,
            timeouts=Timeouts(idle=settings.idle_timeout),
            max_waiters=waiters,
            max_connections=connections,
            access=control,
            log_requests=settings.log_requests,
            certificate=certificate,
        )
        replica = Replica(
            sources, settings.timing, policy, settings.state_dir, history_days=settings.history_days
        )
        _tune_for_latency()
        return replica


class _Worker(Worker):  # type: ignore[misc]
    def run(self) -> None:
        replica: Replica = self.wsgi
        with self.app.stack:
            replica.refresher.start(_FIRST_LISTING_TIMEOUT)
            try:
                if self.app.settings.demo and replica.history:
                    from .demo_history import add_week

                    add_week(replica.refresher, replica.history)
                uvloop.run(self._serve(replica))
            finally:
                replica.stop()

    async def _serve(self, replica: "Replica") -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

        def on_tick() -> None:
            self.notify()
            if not self.alive or os.getppid() != self.ppid:
                stop.set()

        listeners = [each.sock for each in self.sockets]
        scheme = "https" if self.app.settings.access.tls else "http"
        url = f"{scheme}://{join_endpoint(*listeners[0].getsockname()[:2])}"
        fields = {"event": "listening", "url": url, "pid": self.pid}
        _log.info("Serving on %s%s", url, self.app.settings.path_prefix, extra={"fields": fields})
        await replica.serve(listeners, stop, on_tick)


class _Logger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        """Send gunicorn's warnings through the service's own handler, and drop its chatter."""
        self.loglevel = logging.WARNING
        self.error_log.setLevel(self.loglevel)
        self.error_log.propagate = True
