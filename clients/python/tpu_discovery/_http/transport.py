"""One GET to one replica, over `http.client`, with keep-alive, TLS and proxies.

`http.client` has no deadline, DNS has no timeout, and a call may await several replicas at once. So a request
runs on a thread of its own, and the caller closes it when its time is up.
"""

from __future__ import annotations

import base64
import contextlib
import os
import re
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import NamedTuple

from .._errors import DiscoveryError, InvalidRequest
from .._rules.addresses import IPV4, join_endpoint, split_endpoint
from .._version import __version__

MAX_BODY = 64 * 1024 * 1024  # a list of 10,000 TPUs is about a tenth of this
MAX_IDLE_CONNECTIONS = 8
# The service allows 75. A firewall may silently drop a connection sooner, which would cost a timeout.
MAX_IDLE_SECONDS = 30.0

_HEADERS = {
    "User-Agent": f"tpu-discovery/{__version__}",
    "Accept": "application/json, application/problem+json",
}


class BaseUrl(NamedTuple):
    """The base URL of a replica or a proxy."""

    tls: bool
    host: str
    port: int
    prefix: str  # empty, or a path with no slash at its end

    @property
    def authority(self) -> str:
        return join_endpoint(self.host, self.port).removesuffix(":443" if self.tls else ":80")

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"


def parse_url(text: str) -> BaseUrl:
    """Parse a base URL. The ValueError for a bad one never quotes the text, which may hold a secret."""
    if re.search(r"[@?#]", text):
        raise ValueError("a user, password, query or fragment has no place in it")
    match = re.fullmatch(r"(https?)://([^/]+)(/[!-~]*)?", text, re.IGNORECASE | re.ASCII)
    if not match:
        raise ValueError("it is not an http:// or https:// URL")
    try:
        host, port = split_endpoint(match[2])
    except ValueError:
        raise ValueError("its host or port is malformed") from None
    if ":" in host and not match[2].startswith("["):
        raise ValueError("its IPv6 address needs brackets")
    tls = match[1].lower() == "https"
    return BaseUrl(tls, host, port or (443 if tls else 80), (match[3] or "").rstrip("/"))


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # names are in lower case, and repeated headers are joined by commas
    body: bytes


class NoAnswer(Exception):
    """One replica did not answer, and another may. `refusal` is the API's own error, if it sent one."""

    def __init__(self, reason: str, refusal: DiscoveryError | None = None) -> None:
        super().__init__(reason)
        self.refusal = refusal


class ConnectionPool:
    """The connections to one replica.

    Threads share it through a deque's atomic operations. It has no lock, so `fork` cannot copy a held one.
    """

    def __init__(self, url: BaseUrl, use_proxy: bool = False, ca_file: str | None = None) -> None:
        self.url = url
        self.proxy, self.proxy_headers = _proxy_for(url) if use_proxy else (None, {})
        self._arguments = url, use_proxy, ca_file
        self._ca_file = ca_file
        self._tls: ssl.SSLContext | None = None
        self._idle: deque[tuple[HTTPConnection, int, float]] = deque()
        # Unlike __del__, this runs before the sockets' own finalizers when a cycle is collected.
        weakref.finalize(self, _trim, self._idle, 0)

    def __reduce__(self) -> tuple[object, ...]:
        return ConnectionPool, self._arguments

    def connect(self, timeout: float) -> HTTPConnection:
        """Return a new connection. A name's addresses get half of `timeout` each, since one may be silent."""
        url, peer = self.url, self.proxy or self.url
        is_address = IPV4.fullmatch(peer.host) or ":" in peer.host
        connection = HTTPConnection(peer.host, peer.port, timeout=timeout if is_address else timeout / 2)
        if url.tls and self.proxy:
            headers = {"Host": join_endpoint(url.host, url.port), **self.proxy_headers}
            connection.set_tunnel(url.host, url.port, headers)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.connect()
            if url.tls:  # HTTPSConnection would expect a name's final dot in the certificate
                self._tls = self._tls or ssl.create_default_context(cafile=self._ca_file)
                connection.sock.settimeout(timeout)
                connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=url.host.rstrip("."))
            on_failure.pop_all()
        return connection

    def take_idle(self) -> HTTPConnection | None:
        """Remove and return the most recently used connection that is still fit for a request."""
        with contextlib.suppress(IndexError):
            while True:
                connection, pid, since = self._idle.pop()
                is_recent = time.monotonic() - since < MAX_IDLE_SECONDS
                if pid == os.getpid() and is_recent and _is_quiet(connection.sock):
                    return connection
                connection.close()  # in a forked child, this leaves the parent's copy open
        return None

    def put_idle(self, connection: HTTPConnection) -> None:
        self._idle.append((connection, os.getpid(), time.monotonic()))
        _trim(self._idle, MAX_IDLE_CONNECTIONS)

    def close(self) -> None:
        _trim(self._idle, 0)


class PendingRequest:
    """A GET in flight. It calls `on_done` when it has a reply or has failed. Its owner must `close` it."""

    def __init__(
        self,
        pool: ConnectionPool,
        path: str,
        headers: Mapping[str, str],
        connect_timeout: float,
        on_done: Callable[[PendingRequest], None],
    ) -> None:
        self.pool = pool
        self.was_sent = False
        self._target = pool.url.prefix + path
        self._headers = {"Host": pool.url.authority, **_HEADERS, **headers}
        if pool.proxy and not pool.url.tls:
            self._target = f"{pool.url}{path}"
            self._headers.update(pool.proxy_headers)
        self._connect_timeout = max(connect_timeout, 0.001)
        self._on_done = on_done
        self._outcome: Reply | Exception | None = None
        # The lock guards the rest, which the request's thread hands to its owner.
        self._lock = threading.Lock()
        self._interrupt: socket.socket | None = (
            None  # a second descriptor, while the thread waits on the first
        )
        self._reusable: HTTPConnection | None = None
        self._closed = False

    def start(self, deadline: float) -> None:
        try:
            threading.Thread(target=self._run, name="tpu-discovery", daemon=True).start()
        except RuntimeError:  # Python 3.12.1 starts no thread in an `atexit` function
            self._run(max(deadline - time.monotonic(), 0.001))

    def reply(self) -> Reply:
        """Return the reply of a finished request, or raise NoAnswer."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def timeout_error(self, timeout: float) -> NoAnswer:
        """Return the error that says how far an unfinished request got."""
        if self.was_sent:
            return NoAnswer(f"did not answer in time (timeout {timeout:g} s)")
        is_address = IPV4.fullmatch((self.pool.proxy or self.pool.url).host)
        return self._unreachable("timed out" if is_address else "the connection or DNS timed out")

    def keep_alive(self) -> None:
        """Give a finished request's connection back to the pool, if the server allows its reuse."""
        if self._reusable:
            connection, self._reusable = self._reusable, None
            self.pool.put_idle(connection)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._reusable:
                self._reusable.close()
            if self._interrupt:
                with contextlib.suppress(OSError):
                    # Writing stays open: OpenSSL sends an alert, which would otherwise raise SIGPIPE.
                    self._interrupt.shutdown(socket.SHUT_RD)

    def _run(self, read_timeout: float | None = None) -> None:
        try:
            if idle := self.pool.take_idle():
                # The server may have closed it just now. Then a new connection is tried.
                with contextlib.suppress(ConnectionError, ssl.SSLError):
                    self._outcome = self._get(idle, read_timeout)
            if not (self._outcome or self._closed):
                self.was_sent = False
                self._outcome = self._get(self.pool.connect(self._connect_timeout), read_timeout)
        except Exception as error:
            self._outcome = self._explain(error)
        if not self._closed:
            self._on_done(self)

    def _get(self, connection: HTTPConnection, read_timeout: float | None) -> Reply:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(connection.close)
            try:
                with self._lock:
                    if self._closed:
                        raise NoAnswer("connected too late")
                    sock = connection.sock
                    self._interrupt = socket.fromfd(sock.fileno(), sock.family, sock.type)
                sock.settimeout(read_timeout)
                self.was_sent = True
                reply = _exchange(connection, self._target, self._headers)
            finally:
                with self._lock:
                    if self._interrupt:
                        self._interrupt.close()
            with self._lock:
                if connection.sock and not self._closed:
                    self._reusable = connection
                    unless_kept.pop_all()
        return reply

    def _explain(self, error: Exception) -> Exception:
        """Turn a network or protocol error into NoAnswer."""
        if isinstance(error, OSError):
            cause = error.strerror or str(error) or type(error).__name__
            return NoAnswer(f"broke off ({cause})") if self.was_sent else self._unreachable(cause)
        if isinstance(error, IncompleteRead):
            return NoAnswer("cut its reply short")
        malformed = isinstance(error, HTTPException) or (self.was_sent and isinstance(error, ValueError))
        return NoAnswer("answered, but not in HTTP") if malformed else error

    def _unreachable(self, cause: str) -> NoAnswer:
        through = f" through {self.pool.proxy}" if self.pool.proxy else ""
        return NoAnswer(f"cannot be reached{through} ({cause})")


class _FinalResponse(HTTPResponse):
    """`http.client` skips 100 Continue, but would take 103 Early Hints for the answer."""

    def begin(self) -> None:
        super().begin()
        while self.status < 200:
            self.headers = None  # type: ignore[assignment]
            super().begin()


def _exchange(connection: HTTPConnection, target: str, headers: Mapping[str, str]) -> Reply:
    connection.response_class = _FinalResponse
    connection.request("GET", target, headers=headers)
    with connection.getresponse() as response:
        body = bytearray()
        while response.status != 304:  # which has no body, even if it names a Transfer-Encoding
            if len(body) + (response.length or 0) > MAX_BODY:
                raise NoAnswer(f"sent a reply of more than {MAX_BODY >> 20} MB")
            if not (piece := response.read(1 << 18)):
                break
            body += piece
        if response.length:
            raise IncompleteRead(b"")
        fields = {name.lower(): (response.getheader(name) or "").strip() for name in response.headers}
        return Reply(response.status, fields, bytes(body))


def _is_quiet(sock: socket.socket) -> bool:
    """Return whether an idle connection is open, with no bytes that would pass for the next reply."""
    sock.setblocking(False)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, (BlockingIOError, ssl.SSLWantReadError))
    return False


def _trim(idle: deque[tuple[HTTPConnection, int, float]], size: int) -> None:
    with contextlib.suppress(IndexError):  # another thread took the last one
        while len(idle) > size:
            idle.popleft()[0].close()


def _proxy_for(url: BaseUrl) -> tuple[BaseUrl | None, dict[str, str]]:
    """Return the proxy that the environment sets for a URL, and the headers that log in to it."""
    import urllib.parse
    import urllib.request  # slow to load, and few calls use a proxy

    scheme = "https" if url.tls else "http"
    setting = urllib.request.getproxies_environment().get(scheme)
    if not setting or urllib.request.proxy_bypass(join_endpoint(url.host, url.port)):
        return None, {}
    proxy_scheme, _, rest = setting.strip().rpartition("://")
    credentials, _, address = rest.rpartition("@")
    try:
        proxy = parse_url(f"{proxy_scheme or 'http'}://{address}")
        if proxy.tls:
            raise ValueError("a proxy behind TLS is not supported")
    except ValueError as error:
        raise InvalidRequest(f"{scheme}_proxy is unusable ({error}). Write it as http://HOST:PORT.") from None
    basic = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
    return proxy, {"Proxy-Authorization": f"Basic {basic}"} if credentials else {}
