"""A scope's listings as bytes: a line of JSON for the header, and another for the body.

Every later release must read this format. A new field with a default needs no new version.
"""

import hashlib
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ..fleet.node_pool import NodePool
from ..fleet.scope import Scope
from ..fleet.tpu import Tpu
from .moment import Moment

FORMAT = 1

_T = TypeVar("_T")


@dataclass(frozen=True)
class Header:
    format: int
    endpoint: str
    scope: str
    sha256: str
    """Of the body."""
    listed: Moment

    @classmethod
    def of(cls, scope: Scope, body: bytes, listed: Moment) -> "Header":
        return cls(FORMAT, scope.endpoint, scope.name, hashlib.sha256(body).hexdigest(), listed)


@dataclass(frozen=True)
class Zone:
    """One that was unreachable, and so has a listing of its own, or none."""

    scope: str
    zone: str
    listed: Moment | None
    tpus: tuple[Tpu, ...]
    lapsed: bool = False


@dataclass(frozen=True)
class Body:
    tpus: tuple[Tpu, ...]
    node_pools: tuple[NodePool, ...]
    zones: tuple[Zone, ...]


def file_stem(scope: Scope) -> str:
    key = hashlib.sha256(msgspec.json.encode([scope.endpoint, scope.name])).hexdigest()[:24]
    return f"v{FORMAT}-{key}"


def encode_header(header: Header) -> bytes:
    return msgspec.json.encode(header) + b"\n"


def encode_body(body: Body) -> bytes:
    """One TPU at a time: a large fleet in one call would hold the interpreter, and so all answers."""
    tpus = [msgspec.Raw(msgspec.json.encode(tpu)) for tpu in body.tpus]
    return msgspec.json.encode(vars(body) | {"tpus": tpus}) + b"\n"


def decode_header(line: bytes) -> Header:
    """Raises ValueError."""
    return _parse(line, Header)


def decode(data: bytes, scope: Scope) -> tuple[Header, Body]:
    """Raises ValueError."""
    first, _, rest = data.partition(b"\n")
    header = decode_header(first)
    if (header.format, header.endpoint, header.scope) != (FORMAT, scope.endpoint, scope.name):
        raise ValueError("it is of another format, endpoint or scope")
    if header != Header.of(scope, rest, header.listed):
        raise ValueError("its checksum is wrong")
    return header, _parse(rest, Body)


def _parse(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:  # in older msgspec, neither is a ValueError
        raise ValueError(str(error)) from error
