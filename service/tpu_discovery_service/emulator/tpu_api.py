"""The methods of Cloud TPU API v2 that read, apart from any transport."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from .arguments import whole
from .calls import TPU, Call, Caller
from .faults import Faults
from .methods import Reply, invalid_as_400, missing_as_404
from .names import EVERY_ZONE, Parent, numbered
from .paging import Cursor, Listed, Page

# Google publishes neither figure.
_USUAL_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1000


class Store(Protocol):
    def get(self, name: str) -> Listed: ...

    def after(
        self, name: str, parent: Parent, skipped_zones: Collection[str], most: int
    ) -> Sequence[Listed]: ...


@dataclass(frozen=True)
class _Kind:
    collection: str
    noun: str
    store: Store


class TpuApi:
    """Each method raises only ApiError. Queued resources need the permissions of nodes, as at Google."""

    def __init__(self, nodes: Store, queued: Store, faults: Faults) -> None:
        self.largest_page = _LARGEST_PAGE_SIZE
        self.pages_by_offset = False
        self.after_page: dict[str, Callable[[], None]] = {}
        """What to do, once, when an item has been given on a page that is not the last."""
        self._nodes = _Kind("nodes", "Node", nodes)
        self._queued = _Kind("queuedResources", "QueuedResource", queued)
        self._faults = faults

    def get_node(self, caller: Caller, name: str) -> Reply:
        return self._get(self._nodes, caller, name)

    def list_nodes(self, caller: Caller, parent: str, page_size: int, page_token: str) -> Reply:
        return self._list(self._nodes, caller, parent, page_size, page_token)

    def get_queued_resource(self, caller: Caller, name: str) -> Reply:
        return self._get(self._queued, caller, name)

    def list_queued_resources(self, caller: Caller, parent: str, page_size: int, page_token: str) -> Reply:
        return self._list(self._queued, caller, parent, page_size, page_token)

    def _get(self, kind: _Kind, caller: Caller, name: str) -> Reply:
        method = f"Get{kind.noun}"
        self._faults.admit(method, caller.released)
        with invalid_as_400():
            call = Call(TPU, method, "tpu.nodes.get", name, Parent.of(name, kind.collection))
        self._faults.check(call)
        with missing_as_404(call):
            return Reply(kind.store.get(name).encode(caller.encoding), self._faults.garbling)

    def _list(self, kind: _Kind, caller: Caller, parent: str, page_size: int, page_token: str) -> Reply:
        method = f"List{kind.noun}s"
        self._faults.admit(method, caller.released)
        with invalid_as_400():
            where, cursor = Parent.parse(parent), Cursor.parse(page_token, f"{parent}/{kind.collection}")
            size = min(whole("pageSize", page_size, 0) or _USUAL_PAGE_SIZE, self.largest_page)
        self._faults.check(Call(TPU, method, "tpu.nodes.list", parent, where, cursor.page))
        return Reply(self._page(kind, where, cursor, size).encode(caller.encoding), self._faults.garbling)

    def _page(self, kind: _Kind, parent: Parent, cursor: Cursor, size: int) -> Page:
        # Each zone is reported once, which catches a reader that looks only at the last page.
        down = self._faults.unreachable if parent.zone == EVERY_ZONE else frozenset()
        newly_down = sorted(down.difference(cursor.skipped_zones))
        skipped = (*cursor.skipped_zones, *newly_down)
        after, offset = ("", cursor.offset) if self.pages_by_offset else (cursor.after, 0)
        found = kind.store.after(after, parent, skipped, offset + size + 1)[offset:]
        items, token = found[:size], ""
        if len(found) > size:
            token = Cursor(
                cursor.listing, cursor.page + 1, items[-1].name, cursor.offset + size, skipped
            ).token()
            for item in items if self.after_page else ():
                if action := self.after_page.pop(numbered(item.name), None):
                    action()
        unreachable = [str(Parent(parent.project, zone)) for zone in newly_down]
        return Page(kind.collection, items, token, unreachable)
