"""Listing a project's nodes or queued resources whole, though the list may change between pages."""

import re
import time
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

from tpu_discovery._names import is_name

from . import SourceError
from .google_errors import MALFORMED, TIMED_OUT

# Most fleets then take one call. Parsing a page holds the interpreter, and so holds up answers: about
# 11 ms for 500 nodes of 64 workers.
_PAGE_SIZE = 500
_MOST_PASSES = 4
_FIELDS = {"nodes": "nodes", "queuedResources": "queued_resources"}


@dataclass(frozen=True)
class Items:
    by_name: dict[str, Any]
    """Raw protobuf messages, by their full names."""
    unreachable: frozenset[str]
    pages: int


class Lister:
    """Where pages go by offset, deleting an item that one page gave makes the next page skip another.

    So a pass of several pages that lacks something from the pass before it is not believed, and nor is the
    first of all. Passes are repeated until one has all that the last had. Then nothing was deleted during
    that last one, so it skipped nothing, and what both lack is really gone. An idle fleet needs one pass.
    """

    def __init__(self, project: str, zone: str | None, collection: str) -> None:
        self.parent = f"projects/{project}/locations/{zone or '-'}"
        self._zone = zone
        self._collection = collection
        self._expected: AbstractSet[str] | None = None

    def read(self, method: Callable[..., Any], deadline: float) -> Items:
        """If the fleet never rests, give all that any pass saw: each existed at some time during the call."""
        seen = Items({}, frozenset(), 0)
        for _ in range(_MOST_PASSES):
            found = self._pass(method, deadline)
            expected, self._expected = self._expected, set(found.by_name)
            if found.pages == 1 or (expected is not None and expected <= self._expected):
                return found
            seen = Items(seen.by_name | found.by_name, seen.unreachable | found.unreachable, found.pages)
        self._expected = set(seen.by_name)
        return seen

    def _pass(self, method: Callable[..., Any], deadline: float) -> Items:
        pages = list(self._pages(method, deadline))
        # An item that moves between pages comes twice; the later copy is the newer.
        by_name = {item.name: item for page in pages for item in getattr(page, _FIELDS[self._collection])}
        placed = (zone_and_id(name, self._collection, self._zone) for name in by_name)
        if "" in by_name or (by_name and not any(placed)):
            raise SourceError(MALFORMED)
        zones = frozenset(location.rpartition("/")[2] for page in pages for location in page.unreachable)
        # If it is not clear which zones were left out, the listing has failed.
        if zones and (self._zone or "-" in zones or not all(map(is_name, zones))):
            raise SourceError(f"Google reports {self._zone or 'all zones'} as unreachable. Try again later.")
        return Items(by_name, zones, len(pages))

    def _pages(self, method: Callable[..., Any], deadline: float) -> Iterator[Any]:
        """Each page as raw protobuf, which reads forty times faster than the library's wrappers.

        The library's own pager would give every page the whole timeout.
        """
        token = ""
        seen = {token}
        while (left := deadline - time.monotonic()) > 0:
            request = {"parent": self.parent, "page_size": _PAGE_SIZE, "page_token": token}
            wrapped = next(iter(method(request=request, timeout=left, retry=None).pages))
            page = type(wrapped).pb(wrapped)
            yield page
            token = page.next_page_token
            if not token:
                return
            if token in seen:
                raise SourceError(MALFORMED)
            seen.add(token)
        raise SourceError(TIMED_OUT)


def zone_and_id(name: str, collection: str, zone: str | None) -> tuple[str, str] | None:
    """None if it is not of that collection and zone. The project is left aside: it may be a number."""
    match = re.fullmatch(f"projects/[^/]+/locations/([^/]+)/{collection}/(.+)", name, re.DOTALL)
    return (match[1], match[2]) if match and zone in (None, match[1]) else None
