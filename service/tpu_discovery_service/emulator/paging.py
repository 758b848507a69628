"""Pages of a listing.

A token holds the last name given, not a position. So a node that exists throughout a listing is in it
exactly once, whatever is created or deleted meanwhile.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self

from google.cloud import tpu_v2

from tpu_discovery._errors import InvalidRequest

from .messages import Encoding, StoredNode

_FIRST_FIELD = b"\x0a"  # protobuf's tag for field 1, length-delimited


@dataclass(frozen=True)
class Cursor:
    parent: str
    page: int = 1
    after: str = ""
    skipped_zones: tuple[str, ...] = ()
    """Zones that an earlier page called unreachable. They stay out of the listing."""

    @classmethod
    def parse(cls, token: str, parent: str) -> Self:
        if not token:
            return cls(parent)
        try:
            fields = json.loads(base64.urlsafe_b64decode(token))
        except (ValueError, RecursionError):
            fields = None
        match fields:
            case [issued_for, int(page), str(after), list(zones)] if issued_for == parent:
                return cls(parent, page, after, tuple(map(str, zones)))
        raise InvalidRequest("The page token is not from this listing. Pass nextPageToken on unchanged.")

    def token(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(astuple(self)).encode()).decode()


@dataclass(frozen=True)
class Page:
    """A ListNodesResponse."""

    nodes: Sequence[StoredNode]
    next_token: str
    unreachable: Sequence[str]

    def encode(self, encoding: Encoding) -> bytes:
        nodes = [node.encode(encoding) for node in self.nodes]
        return self._protobuf(nodes) if encoding is Encoding.PROTOBUF else self._json(nodes)

    def _protobuf(self, nodes: list[bytes]) -> bytes:
        # Messages that are joined end to end read as one.
        rest = tpu_v2.ListNodesResponse.pb()(next_page_token=self.next_token, unreachable=self.unreachable)
        framed = [part for node in nodes for part in (_FIRST_FIELD, _varint(len(node)), node)]
        return b"".join([*framed, rest.SerializeToString()])

    def _json(self, nodes: list[bytes]) -> bytes:
        # Google leaves out what is empty, so a listing of nothing is {}.
        rest = {"nextPageToken": self.next_token, "unreachable": self.unreachable}
        members = [b'"nodes":[%b]' % b",".join(nodes)] if nodes else []
        members += [f'"{key}":{json.dumps(value)}'.encode() for key, value in rest.items() if value]
        return b"{%b}" % b",".join(members)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
