"""HTTP proxies, for callers who ask for them. Imported only then: `urllib.request` is slow to import."""

from __future__ import annotations

import base64
import socket
import urllib.parse
import urllib.request

from .._addresses import join_endpoint
from .._errors import InvalidRequest
from .replies import NoAnswer, ReplyParser
from .sockets import time_left
from .urls import Url, parse_url


class Proxy:
    def __init__(self, setting: str) -> None:
        """Raises ValueError."""
        scheme, _, rest = setting.strip().rpartition("://")
        credentials, _, address = rest.rpartition("@")
        self.url = parse_url(f"{scheme or 'http'}://{address}")
        if self.url.tls:
            raise ValueError("a proxy behind TLS is not supported")
        basic = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
        self.header_lines = f"Proxy-Authorization: Basic {basic}\r\n" if credentials else ""

    def tunnel(self, stream: socket.socket, url: Url, deadline: float) -> None:
        """Turn a connection to the proxy into one to `url`."""
        peer = join_endpoint(url.host, url.port)
        stream.sendall(f"CONNECT {peer} HTTP/1.1\r\nHost: {peer}\r\n{self.header_lines}\r\n".encode())
        parser, reply = ReplyParser(head_only=True), None
        while reply is None:
            stream.settimeout(time_left(deadline))
            reply = parser.feed(stream.recv(4096))
        if reply.status >= 300:
            raise NoAnswer(f"is behind a proxy that answered {reply.status}")


def proxy_for(url: Url) -> Proxy | None:
    scheme = "https" if url.tls else "http"
    setting = urllib.request.getproxies_environment().get(scheme)
    if not setting or urllib.request.proxy_bypass(join_endpoint(url.host, url.port)):
        return None
    try:
        return Proxy(setting)
    except ValueError as error:
        raise InvalidRequest(f"{scheme}_proxy is unusable ({error}). Write it as http://HOST:PORT.") from None
