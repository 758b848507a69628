"""A rendered answer, and its bytes on the wire."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from http import HTTPStatus

from .contract import Note, Standing
from .request import Request

PROBLEM_TYPE = "application/problem+json"

_AGE = b"Age: %d\r\nCache-Status: tpu-discovery; hit; ttl=%d\r\n"
_TAG = re.compile(rb'"[^"]*"|\*')


class Answer:
    """All but the headers that depend on the moment, which `reply` adds."""

    __slots__ = ("_head", "_head_304", "basis", "body", "etag", "passing", "route", "standing", "status")

    def __init__(self, status: int, headers: Iterable[tuple[str, str]], body: bytes, note: Note) -> None:
        self.status = status
        self.body = body
        self.route = note.route
        self.passing = note.passing
        self.basis = note.basis
        self.standing = note.standing
        self.etag = b'"%s"' % hashlib.sha256(body).hexdigest()[:20].encode()
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers if name != "Content-Length")
        shared = b"ETag: %s\r\nCache-Control: no-cache\r\n" % self.etag
        self._head_304 = b"HTTP/1.1 304 Not Modified\r\n" + shared
        self._head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}"
            f"Content-Length: {len(body)}\r\nX-Content-Type-Options: nosniff\r\n"
        ).encode("latin-1") + shared

    def holds(self, now: float) -> bool:
        """Whether Flask would still render this very answer. If so, bring its standing up to date."""
        standing = self.basis.standing(now) if self.basis else None
        if standing is None:
            return False
        self.standing = standing
        return True

    def matches(self, request: Request) -> bool:
        """RFC 9110's weak comparison with If-None-Match."""
        given = request.headers.get(b"if-none-match")
        if given is None or given == self.etag:
            return given is not None
        return any(tag == self.etag or (tag == b"*" and self.status == 200) for tag in _TAG.findall(given))

    def reply(self, request: Request, now: float, date: bytes, *, unchanged: bool) -> tuple[bytes, bytes]:
        head = b"%s%s%s%s\r\n" % (
            self._head_304 if unchanged else self._head,
            date,
            _age_lines(self.standing, now),
            request.connection,
        )
        return head, b"" if unchanged or request.method == b"HEAD" else self.body


def _age_lines(standing: Standing | None, now: float) -> bytes:
    if standing is None or standing.since is None:
        return b""
    # Rounded so that ttl is negative from the very moment of turning stale.
    return _AGE % (now - standing.since, math.ceil(standing.stale_at - now) - 1)


def problem_body(status: int, code: str, detail: str, **members: object) -> bytes:
    """An RFC 9457 error."""
    title = HTTPStatus(status).phrase
    fields = {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}
    return json.dumps(fields | members, separators=(",", ":")).encode() + b"\n"


def problem(status: int, code: str, detail: str, *headers: tuple[str, str]) -> Answer:
    """An error of the front's own, for a request that does not reach Flask."""
    return Answer(
        status, [("Content-Type", PROBLEM_TYPE), *headers], problem_body(status, code, detail), Note()
    )


def too_many(detail: str) -> Answer:
    return problem(429, "too_many_requests", detail, ("Retry-After", "5"))
