"""The methods of Cloud TPU API v2, apart from any transport."""

from dataclasses import dataclass

from tpu_discovery._errors import InvalidRequest, NotFound

from .arguments import whole
from .calls import Call, Caller
from .errors import ApiError
from .faults import Faults, Garbling
from .names import EVERY_ZONE, Parent
from .nodes import Nodes
from .paging import Cursor, Page

_SERVICE = "tpu.googleapis.com"
# Google publishes neither figure.
_USUAL_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Reply:
    body: bytes
    garbling: Garbling | None
    """What the transport is to do to the body."""


class TpuApi:
    """Each method raises only ApiError."""

    def __init__(self, nodes: Nodes, faults: Faults) -> None:
        self.largest_page = _LARGEST_PAGE_SIZE
        self._nodes = nodes
        self._faults = faults

    def get_node(self, caller: Caller, name: str) -> Reply:
        self._faults.admit("GetNode", caller.released)
        try:
            call = Call(_SERVICE, "tpu.nodes.get", name, Parent.of_node(name))
        except InvalidRequest as error:
            raise ApiError(400, str(error)) from error
        self._faults.check(call)
        try:
            return Reply(self._nodes.get(name).encode(caller.encoding), self._faults.garbling)
        except NotFound as error:
            raise ApiError.of_call(call, 404) from error

    def list_nodes(self, caller: Caller, parent: str, page_size: int, page_token: str) -> Reply:
        self._faults.admit("ListNodes", caller.released)
        try:
            where, cursor = Parent.parse(parent), Cursor.parse(page_token, parent)
            size = min(whole("pageSize", page_size, 0) or _USUAL_PAGE_SIZE, self.largest_page)
        except InvalidRequest as error:
            raise ApiError(400, str(error)) from error
        self._faults.check(Call(_SERVICE, "tpu.nodes.list", parent, where, cursor.page))
        return Reply(self._page(where, cursor, size).encode(caller.encoding), self._faults.garbling)

    def _page(self, parent: Parent, cursor: Cursor, size: int) -> Page:
        # Each zone is reported once, which catches a reader that looks only at the last page.
        down = self._faults.unreachable if parent.zone == EVERY_ZONE else frozenset()
        newly_down = sorted(down.difference(cursor.skipped_zones))
        skipped = (*cursor.skipped_zones, *newly_down)
        nodes = self._nodes.after(cursor.after, parent, skipped, size + 1)
        more = len(nodes) > size
        token = Cursor(cursor.parent, cursor.page + 1, nodes[size - 1].name, skipped).token() if more else ""
        return Page(nodes[:size], token, [str(Parent(parent.project, zone)) for zone in newly_down])
