"""Requests to one replica: the connection, the request's bytes, and the reading of its reply."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .replies import NoAnswer, Reply, ReplyParser
from .sockets import connect, time_left
from .urls import Url

if TYPE_CHECKING:
    import ssl

    from .proxies import Proxy


class Exchange:
    """A request that has been sent. It never blocks, so that one thread can listen to several."""

    def __init__(self, stream: socket.socket, not_yet: tuple[type[OSError], ...]) -> None:
        stream.setblocking(False)
        self._stream = stream
        self._not_yet = not_yet
        self._parser = ReplyParser()

    def fileno(self) -> int:
        return self._stream.fileno()

    def advance(self) -> Reply | None:
        """Read once. Return the reply if that completes it; raise NoAnswer if nothing will."""
        try:
            # More than a TLS record, so that no bytes stay in the TLS layer, where poll cannot see them.
            return self._parser.feed(self._stream.recv(65536))
        except self._not_yet:
            return None
        except OSError as error:
            raise NoAnswer(f"broke off ({_cause(error)})") from error

    def close(self) -> None:
        self._stream.close()


class Dialer:
    """Each request gets a connection of its own, so threads and forked processes share none."""

    def __init__(self, url: Url, headers: Mapping[str, str], use_proxy: bool) -> None:
        self.url = url
        self._proxy = _proxy_for(url) if use_proxy else None
        self._tls: ssl.SSLContext | None = None
        self._not_yet = _tls_not_yet() if url.tls else (BlockingIOError,)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        base = url.prefix
        if self._proxy and not url.tls:
            base, lines = str(url), lines + self._proxy.header_lines
        self._before_path = f"GET {base}".encode()
        self._after_path = f" HTTP/1.1\r\nHost: {url.authority}\r\n{lines}Connection: close\r\n\r\n".encode()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tls": None}  # a TLS context cannot be pickled

    def send(self, path: str, deadline: float) -> Exchange:
        """Connect and send a GET by the deadline, or raise NoAnswer."""
        hop = self._proxy.url if self._proxy else self.url
        stream = None
        try:
            stream = connect(hop.host, hop.port, deadline)
            if self.url.tls:
                stream = self._secure(stream, deadline)
            stream.settimeout(time_left(deadline))
            stream.sendall(self._before_path + path.encode() + self._after_path)
            exchange, stream = Exchange(stream, self._not_yet), None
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
            self._tls = ssl.create_default_context()
        stream.settimeout(time_left(deadline))  # `ssl` applies this to the handshake as a whole
        return self._tls.wrap_socket(stream, server_hostname=self.url.host.rstrip("."))


def _proxy_for(url: Url) -> Proxy | None:
    from .proxies import proxy_for

    return proxy_for(url)


def _tls_not_yet() -> tuple[type[OSError], ...]:
    import ssl

    return BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


def _cause(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__
