"""A request, as far as the front needs it."""

from dataclasses import dataclass


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    headers: dict[bytes, bytes]
    """Names in lower case."""
    peer: str
    secure: bool
    connection: bytes
    """The reply's Connection header line, or nothing."""


CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"

HEADERS = frozenset(
    b"authorization connection content-length host if-none-match prefer transfer-encoding "
    b"x-forwarded-for x-forwarded-proto".split()
)
"""Those that the front reads. Others are dropped as they arrive."""
