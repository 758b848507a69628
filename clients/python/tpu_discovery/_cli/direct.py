"""`--direct`: the service runs in this process. The full package supplies it, through an entry point."""

from __future__ import annotations

import argparse
import contextlib
import socket
from collections.abc import Callable
from dataclasses import replace
from http.client import HTTPConnection
from typing import Any, Protocol, TypeVar

from .._errors import DiscoveryError, InvalidRequest, reworded
from .._http.routes import Service
from .._http.tokens import Tokens
from .._http.transport import ConnectionPool, NoAnswer, Reply, parse_url
from .._rules.names import TpuRef, parse_ref
from . import plugins

T = TypeVar("T")

_GROUP = "tpu_discovery.direct"
_URL = "http://direct.invalid"  # it is never dialled
# The service's advice, and what it becomes where there is no service to visit.
# A test fails if the service no longer says one of these.
ADVICE = {
    "is still loading. Try again in a moment.": "has not come in time. Raise --timeout.",
    " /scopes ": " `tpu-discovery doctor --direct` ",
    "This service lists": "--direct lists",
    " The service keeps trying.": "",
}


class Replica(Protocol):
    listing_timeout: float

    def start(self, timeout: float) -> None:
        """Start, unless that is done, and wait up to `timeout` seconds for the first listings."""

    def connect(self) -> socket.socket: ...

    def stop(self) -> None: ...


class _SocketPairs(ConnectionPool):
    def __init__(self, replica: Replica) -> None:
        super().__init__(parse_url(_URL))
        self._replica = replica

    def connect(self, timeout: float) -> HTTPConnection:
        connection = HTTPConnection(self.url.host)
        connection.sock = self._replica.connect()
        return connection


class DirectService(Service):
    def __init__(self, replica: Replica, timeout: float) -> None:
        super().__init__([_SocketPairs(replica)], Tokens(), timeout)
        try:
            replica.start(self.timeout)
        except DiscoveryError as error:
            raise reworded(error, local_advice(str(error))) from None

    def _interpret(self, read: Callable[[Any, Reply], T], reply: Reply, *, is_json: bool = True) -> T:
        """Raise a failing source's own error: there is no URL to name, and no other replica to ask."""
        if reply.status != 200:
            reply = replace(reply, body=local_advice(reply.body.decode()).encode())
        try:
            return super()._interpret(read, reply, is_json=is_json)
        except NoAnswer as failure:
            raise failure.refusal or failure from None


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for sources. Only a command that was given --direct pays for loading them."""
    entry = plugins.find(_GROUP).get("direct")
    if entry is None:
        raise plugins.needs_full_package("--direct")
    plugin = plugins.load(entry)
    plugin.add_flags(parser)
    parser.set_defaults(prepare_direct=plugin.prepare)


def prepare(args: argparse.Namespace) -> Replica:
    """Check the flags, and return a replica that has not started."""
    if args.url or args.ca_file or args.use_proxy:
        raise InvalidRequest("--direct asks no service. Leave out --url, --ca-file and --use-proxy.")
    replica: Replica = args.prepare_direct(args, _named(args))
    return replica


def _named(args: argparse.Namespace) -> TpuRef | None:
    names = vars(args).get("name") or []
    with contextlib.suppress(InvalidRequest):  # the command reports a bad name
        return parse_ref(names if isinstance(names, str) else ",".join(names))
    return None


def local_advice(text: str) -> str:
    for old, new in ADVICE.items():
        text = text.replace(old, new)
    return text
