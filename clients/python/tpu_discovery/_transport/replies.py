"""An HTTP/1.1 reply, parsed from bytes as they arrive. No I/O."""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import NamedTuple

from .._errors import DiscoveryError

MAX_HEAD = 64 * 1024
MAX_REPLY = 64 * 1024 * 1024  # a list of 10,000 TPUs is about a tenth of this

_STATUS_LINE = re.compile(r"HTTP/1\.[01] ([1-5][0-9][0-9])(?: .*)?")
_LENGTH = re.compile(r"[0-9]{1,18}")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # names in lower case; repeated ones joined by commas
    body: bytes


class NoAnswer(Exception):
    """One replica did not answer, and another may. `refusal` is the API's own account, if it gave one."""

    def __init__(self, reason: str, refusal: DiscoveryError | None = None) -> None:
        super().__init__(reason)
        self.refusal = refusal


class ReplyParser:
    """Each step is a generator that yields when it needs more bytes."""

    def __init__(self, *, head_only: bool = False) -> None:
        self.received = 0
        self._buffer = bytearray()
        self._persistent = False
        self._ended = False
        self._head_only = head_only
        self._steps = self._reply()

    @property
    def reusable(self) -> bool:
        """Once the reply is whole: whether its connection can carry another request."""
        return self._persistent and not self._ended and not self._buffer

    def feed(self, data: bytes) -> Reply | None:
        """Take the next bytes, or none at the end of the stream. Return the reply once it is whole."""
        self.received += len(data)
        _check_size(self.received)
        self._buffer += data
        self._ended = not data
        try:
            next(self._steps)
        except StopIteration as finished:
            reply: Reply = finished.value
            return reply
        if self._ended:
            raise NoAnswer("cut its reply short" if self.received else "closed the connection")
        return None

    def _reply(self) -> Generator[None, None, Reply]:
        status = 100
        while status < 200:
            head = yield from self._through(b"\r\n\r\n")
            status, headers = _parse_head(head)
        closing = "close" in headers.get("connection", "").lower()
        self._persistent = head.startswith(b"HTTP/1.1") and not closing
        if self._head_only or status in (204, 304):
            return Reply(status, headers, b"")
        return Reply(status, headers, (yield from self._body(headers)))

    def _body(self, headers: dict[str, str]) -> Generator[None, None, bytes]:
        if "transfer-encoding" in headers:
            if headers["transfer-encoding"].lower() != "chunked":
                raise _not_http()
            return (yield from self._chunks())
        if "content-length" in headers:
            if not _LENGTH.fullmatch(headers["content-length"]):
                raise _not_http()
            return (yield from self._exactly(int(headers["content-length"])))
        while not self._ended:
            yield
        return bytes(self._buffer)

    def _chunks(self) -> Generator[None, None, bytes]:
        body = bytearray()
        while size := _chunk_size((yield from self._through(b"\r\n"))):
            body += yield from self._exactly(size)
            if (yield from self._exactly(2)) != b"\r\n":
                raise _not_http()
        while (yield from self._through(b"\r\n")):
            pass  # trailers
        return bytes(body)

    def _through(self, mark: bytes) -> Generator[None, None, bytes]:
        while (end := self._buffer.find(mark, 0, MAX_HEAD)) < 0:
            if len(self._buffer) >= MAX_HEAD:
                raise _not_http()
            yield
        return self._take(end + len(mark))[:end]

    def _exactly(self, size: int) -> Generator[None, None, bytes]:
        _check_size(size)
        while len(self._buffer) < size:
            yield
        return self._take(size)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


def _parse_head(head: bytes) -> tuple[int, dict[str, str]]:
    first, *lines = head.decode("latin-1").split("\r\n")
    status = _STATUS_LINE.fullmatch(first)
    if not status:
        raise _not_http()
    headers: dict[str, str] = {}
    for line in lines:
        name, _, value = line.partition(":")
        name, value = name.lower(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return int(status[1]), headers


def _chunk_size(line: bytes) -> int:
    match = re.fullmatch(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;.*)?", line)
    if not match:
        raise _not_http()
    return int(match[1], 16)


def _check_size(size: int) -> None:
    if size > MAX_REPLY:
        raise NoAnswer(f"sent a reply of more than {MAX_REPLY >> 20} MB")


def _not_http() -> NoAnswer:
    return NoAnswer("answered, but not in HTTP")
