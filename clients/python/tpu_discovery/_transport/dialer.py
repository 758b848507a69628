"""Requests to one replica: the connection, the request's bytes, and the reading of its reply."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .pool import Pool
from .replies import NoAnswer, Reply, ReplyParser
from .sockets import connect, time_left
from .urls import Url

if TYPE_CHECKING:
    import ssl

    from .proxies import Proxy


class Exchange:
    """A request that has been sent. It never blocks, so that one thread can listen to several."""

    def __init__(
        self, stream: socket.socket, request: bytes, not_yet: tuple[type[OSError], ...], *, reused: bool
    ) -> None:
        self.stream = stream
        self.request = request
        self._not_yet = not_yet
        self._reused = reused
        self._parser = ReplyParser()

    @property
    def may_repeat(self) -> bool:
        """Whether a failure may only mean that the server closed an idle connection as we wrote to it."""
        return self._reused and not self._parser.received

    @property
    def reusable(self) -> bool:
        return self._parser.reusable

    def fileno(self) -> int:
        return self.stream.fileno()

    def advance(self) -> Reply | None:
        """Read once. Return the reply if that completes it; raise NoAnswer if nothing will."""
        try:
            # More than a TLS record, so that no bytes stay in the TLS layer, where poll cannot see them.
            return self._parser.feed(self.stream.recv(65536))
        except self._not_yet:
            return None
        except OSError as error:
            raise NoAnswer(f"broke off ({_cause(error)})") from error

    def close(self) -> None:
        self.stream.close()


class Dialer:
    """A request has its connection to itself, until `keep` takes that back for the next."""

    def __init__(self, url: Url, headers: Mapping[str, str], use_proxy: bool, ca_file: str | None) -> None:
        self._ca_file = ca_file
        self.url = url
        self._proxy = _proxy_for(url) if use_proxy else None
        self._pool = Pool()
        self._tls: ssl.SSLContext | None = None
        self._not_yet = _tls_not_yet() if url.tls else (BlockingIOError,)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        base = url.prefix
        if self._proxy and not url.tls:
            base, lines = str(url), lines + self._proxy.header_lines
        self._before_path = f"GET {base}"
        self._after_path = f" HTTP/1.1\r\nHost: {url.authority}\r\n{lines}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tls": None}  # a TLS context cannot be pickled

    def request(self, path: str, header_lines: str = "") -> bytes:
        return f"{self._before_path}{path}{self._after_path}{header_lines}\r\n".encode()

    def send(self, request: bytes, deadline: float, *, reuse: bool) -> Exchange:
        """Send by the deadline, or raise NoAnswer."""
        while reuse and (stream := self._pool.take()):
            if self._is_quiet(stream) and _send_whole(stream, request):
                return Exchange(stream, request, self._not_yet, reused=True)
            stream.close()
        return self._dial(request, deadline)

    def keep(self, exchange: Exchange) -> None:
        if exchange.reusable:
            self._pool.give(exchange.stream)
        else:
            exchange.close()

    def close(self) -> None:
        self._pool.close()

    def _is_quiet(self, stream: socket.socket) -> bool:
        """Whether an idle connection is open, with no bytes that would pass for the next reply."""
        try:
            stream.recv(1)
        except OSError as error:
            return isinstance(error, self._not_yet)
        return False

    def _dial(self, request: bytes, deadline: float) -> Exchange:
        hop = self._proxy.url if self._proxy else self.url
        stream = None
        try:
            stream = connect(hop.host, hop.port, deadline)
            if self.url.tls:
                stream = self._secure(stream, deadline)
            stream.settimeout(time_left(deadline))
            stream.sendall(request)
            stream.setblocking(False)
            exchange, stream = Exchange(stream, request, self._not_yet, reused=False), None
        except OSError as error:
            through = f" through {hop}" if self._proxy else ""
            raise NoAnswer(f"cannot be reached{through} ({_cause(error)})") from error
        finally:
            if stream:
                stream.close()
        return exchange

    def _secure(self, stream: socket.socket, deadline: float) -> socket.socket:
        import ssl  # slow to import

        if self._proxy:
            self._proxy.tunnel(stream, self.url, deadline)
        if self._tls is None:
            self._tls = ssl.create_default_context(cafile=self._ca_file)
        stream.settimeout(time_left(deadline))  # `ssl` applies this to the handshake as a whole
        return self._tls.wrap_socket(stream, server_hostname=self.url.host.rstrip("."))


def _send_whole(stream: socket.socket, request: bytes) -> bool:
    try:
        return stream.send(request) == len(request)
    except OSError:
        return False


def _proxy_for(url: Url) -> Proxy | None:
    from .proxies import proxy_for

    return proxy_for(url)


def _tls_not_yet() -> tuple[type[OSError], ...]:
    import ssl

    return BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


def _cause(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__
