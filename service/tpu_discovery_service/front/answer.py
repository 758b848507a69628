"""A rendered answer, what its view noted about it, and its bytes on the wire."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import responses

from .contract import Basis, Standing
from .request import Request

PROBLEM_TYPE = "application/problem+json"

Headers = tuple[tuple[str, str], ...]
Reply = tuple[bytes, bytes, bytes]
"""The head, then the body in two parts."""
PerHost = Callable[[Mapping[str, list[str]], str], "Answer | None"]
"""From a host's own parameters and its address to its answer, or None where the shared answer is that."""

_AGE = b"Age: %d\r\nCache-Status: tpu-discovery; hit; ttl=%d\r\n"
_NOT_MODIFIED = b"HTTP/1.1 304 Not Modified\r\nCache-Control: no-cache\r\nETag: %s\r\n"
_JSON = json.JSONEncoder(separators=(",", ":"))


@dataclass(slots=True)
class Note:
    """Filled in while Flask handles a request. An answer with no basis is never kept or shared."""

    caller: str = ""
    """The client's address. A view that reads this or `origin` must give no basis."""
    origin: str = ""
    """The scheme and host by which the client reached the service."""
    route: str = "none"
    basis: Basis | None = None
    standing: Standing | None = None
    """As it was when the view read its data."""
    passing: bool = False
    """The answer is an error that a waiter waits through."""
    per_host: PerHost | None = None
    """It is called on the event loop for every request, so it must take constant time."""
    size: int = 0
    """The bytes that `per_host` keeps alive."""


class Prefix:
    """The start of many hosts' bodies, which is neither copied nor hashed again for each."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.hash = hashlib.sha256(data)


_NO_PREFIX = Prefix(b"")


class Answer:
    """All but the headers that depend on the moment, which `reply` adds."""

    __slots__ = (
        "_head",
        "_prefix",
        "basis",
        "body",
        "etag",
        "passing",
        "per_host",
        "route",
        "size",
        "standing",
        "status",
    )

    def __init__(
        self, status: int, headers: Headers, body: bytes, note: Note, prefix: Prefix = _NO_PREFIX
    ) -> None:
        self.status = status
        self.body = body
        self.size = len(body) + note.size
        self.route = note.route
        self.passing = note.passing
        self.basis = note.basis
        self.standing = note.standing
        self.per_host = note.per_host
        self._prefix = prefix.data
        (whole := prefix.hash.copy()).update(body)
        self.etag = b'"%s"' % whole.hexdigest()[:20].encode()
        self._head = b"%sContent-Length: %d\r\nETag: %s\r\n" % (
            _start(status, headers),
            len(prefix.data) + len(body),
            self.etag,
        )

    def holds(self, now: float) -> bool:
        """Whether Flask would still render this very answer. If so, bring its standing up to date."""
        standing = self.basis.standing(now) if self.basis else None
        if standing is None:
            return False
        self.standing = standing
        return True

    def matches(self, request: Request) -> bool:
        """RFC 9110's weak comparison with If-None-Match."""
        given = request.headers.get(b"if-none-match", b"")
        return self.etag in given or (self.status == 200 and given.strip() == b"*")  # a tag has its quotes

    def reply(self, request: Request, now: float, lines: bytes, *, unchanged: bool) -> Reply:
        """`lines` are more headers."""
        standing = self.standing
        if standing and standing.since is not None:
            # Rounded so that ttl is negative from the very moment of turning stale.
            lines += _AGE % (now - standing.since, math.ceil(standing.stale_at - now) - 1)
        start = _NOT_MODIFIED % self.etag if unchanged else self._head
        head = b"%s%s%s\r\n" % (start, lines, request.connection)
        return (head, b"", b"") if unchanged or request.method == b"HEAD" else (head, self._prefix, self.body)


@functools.lru_cache(256)
def _start(status: int, headers: Headers) -> bytes:
    fixed = (("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-cache"))
    lines = "".join(f"{name}: {value}\r\n" for name, value in (*headers, *fixed))
    return f"HTTP/1.1 {status} {responses[status]}\r\n{lines}".encode("latin-1")


def json_body(document: object) -> bytes:
    return f"{_JSON.encode(document)}\n".encode()


def problem_body(status: int, code: str, detail: str, **members: object) -> bytes:
    """An RFC 9457 error."""
    title = responses[status]
    fields = {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}
    return json_body(fields | members)


def problem(status: int, code: str, detail: str, *headers: tuple[str, str], route: str = "none") -> Answer:
    """An error of the front's own, which Flask does not render."""
    body = problem_body(status, code, detail)
    return Answer(status, (("Content-Type", PROBLEM_TYPE), *headers), body, Note(route=route))


def too_many(detail: str) -> Answer:
    return problem(429, "too_many_requests", detail, ("Retry-After", "5"))
