"""The disk copy's format: a line of JSON for the header, and another for the body.

Every later release must read it. Field names are part of the format, including those of `Tpu` and
`NodePool`. A new field with a default needs no new version.
"""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from tpu_discovery._rules.times import format_time

from ..fleet.listing import SeenTpu
from ..fleet.node_pool import NodePool
from ..fleet.scope import Scope
from ..fleet.tpu import Tpu

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

FORMAT = 1

_T = TypeVar("_T")


@dataclass(frozen=True)
class Timestamp:
    wall: float
    monotonic: float
    boot: str
    """Monotonic times compare only within one boot. Empty where the system does not name its boots."""

    @classmethod
    def ago(cls, seconds: float) -> Self:
        try:
            boot = _BOOT_ID.read_text().strip()
        except OSError:
            boot = ""
        return cls(time.time() - seconds, time.monotonic() - seconds, boot)

    def age(self) -> float | None:
        """The greater age by the two clocks, since one may have been set back. None for a future time."""
        now = self.ago(0)
        if not self.wall <= now.wall:
            return None
        same_boot = self.boot and self.boot == now.boot
        return max(now.wall - self.wall, now.monotonic - self.monotonic if same_boot else 0)


def date_of(wall: float) -> str:
    """Written like a TPU's `created`, so that the two compare as text."""
    return format_time(wall)


@dataclass(frozen=True)
class Header:
    format: int
    endpoint: str
    scope: str
    sha256: str
    """The body's checksum."""
    listed: Timestamp

    @classmethod
    def of(cls, scope: Scope, body: bytes | bytearray, listed: Timestamp) -> "Header":
        return cls(FORMAT, scope.endpoint, scope.name, hashlib.sha256(body).hexdigest(), listed)


@dataclass(frozen=True)
class SavedZone:
    """A zone that was unreachable, with its own last listing if it has one."""

    scope: str
    zone: str
    listed: Timestamp | None
    tpus: tuple[Tpu, ...]
    lapsed: bool = False


@dataclass(frozen=True)
class Body:
    tpus: tuple[Tpu, ...]
    node_pools: tuple[NodePool, ...]
    zones: tuple[SavedZone, ...]
    seen: frozenset[SeenTpu] = frozenset()

    @property
    def every_tpu(self) -> tuple[Tpu, ...]:
        return *self.tpus, *(tpu for zone in self.zones for tpu in zone.tpus)


def file_stem(scope: Scope) -> str:
    key = hashlib.sha256(msgspec.json.encode([scope.endpoint, scope.name])).hexdigest()[:24]
    return f"v{FORMAT}-{key}"


def encode_header(header: Header) -> bytes:
    return msgspec.json.encode(header) + b"\n"


def encode_body(body: Body) -> bytearray:
    """Encodes one TPU at a time. One call for a large fleet would hold the GIL, and delay requests."""
    tpus = [msgspec.Raw(msgspec.json.encode(tpu)) for tpu in body.tpus]
    line = bytearray()  # so that the newline costs no copy
    msgspec.json.Encoder().encode_into(vars(body) | {"tpus": tpus}, line)
    line += b"\n"
    return line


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
