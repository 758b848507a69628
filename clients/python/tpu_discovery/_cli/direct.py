"""`--direct`: the service runs in this process. The full package supplies it, through an entry point."""

from __future__ import annotations

import argparse
import contextlib
import socket
from collections.abc import Callable, Mapping
from http.client import HTTPConnection
from typing import Any, Literal, Protocol, TypeVar

from .._errors import InvalidRequest, reworded
from .._http.routes import Service
from .._http.tokens import Tokens
from .._http.transport import ConnectionPool, NoAnswer, Reply, parse_url
from .._rules.names import TpuRef, parse_ref
from . import plugins

T = TypeVar("T")
Subject = Literal["tpus", "tpus and notices", "node pools"]
"""What a command needs to have listed."""

_GROUP = "tpu_discovery.direct"
_URL = "http://direct.invalid"  # it is never dialled


class LocalService(Protocol):
    """The value of `--direct`, once the flags for its sources are read."""

    listing_timeout: float
    shared_flags: Mapping[str, str | None]
    """What the command takes from the flags that the sources have too, such as --zone."""

    def start(self, subject: Subject, timeout: float) -> None:
        """Start, unless that is done, and wait up to `timeout` seconds for the first listings."""

    def connect(self) -> socket.socket: ...

    def stop(self) -> None: ...


class DirectService(Service):
    def __init__(self, local: LocalService, subject: Subject, timeout: float) -> None:
        super().__init__([_SocketPairs(local)], Tokens(), timeout)
        local.start(subject, self.timeout)

    def _interpret(self, read: Callable[[Any, Reply], T], reply: Reply, *, is_json: bool = True) -> T:
        """Raise a failing source's own error: there is no URL to name, and no other replica to ask."""
        try:
            return super()._interpret(read, reply, is_json=is_json)
        except NoAnswer as failure:
            error = failure.refusal
            if error and error.cause == "still_loading":
                raise reworded(error, f"{error} Raise --timeout.") from None
            raise error or failure from None


class _SocketPairs(ConnectionPool):
    def __init__(self, local: LocalService) -> None:
        super().__init__(parse_url(_URL))
        self._local = local

    def connect(self, timeout: float) -> HTTPConnection:
        connection = HTTPConnection(self.url.host)
        connection.sock = self._local.connect()
        return connection


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for sources. Only a command that was given --direct pays for loading them."""
    _plugin().add_flags(parser)


def read_flags(args: argparse.Namespace) -> LocalService:
    """Check the flags, and return a service that has not started."""
    if args.url or args.ca_file or args.use_proxy:
        raise InvalidRequest("--direct asks no service. Leave out --url, --ca-file and --use-proxy.")
    local: LocalService = _plugin().read_flags(args, _named(args))
    return local


def _plugin() -> Any:
    entry = plugins.find(_GROUP).get("direct")
    if entry is None:
        raise plugins.needs_full_package("--direct")
    return plugins.load(entry)


def _named(args: argparse.Namespace) -> TpuRef | None:
    names = vars(args).get("name") or []
    with contextlib.suppress(InvalidRequest):  # the command reports a bad name
        return parse_ref(names if isinstance(names, str) else ",".join(names))
    return None
